"""Runs the code blocks of README.md and docs/, and checks the manual's links and names.

A page's blocks run in order in one temporary directory, and its Python blocks share one module.
"""

import json
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path
from pkgutil import resolve_name

import cv2
import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from saledge.cli.app import create_app
from saledge.compiler.targets import load_target

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    *(path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("docs/**/*.md"))),
]

UNRUNNABLE_COMMANDS = {
    "README.md": {
        "python3.14 -m venv": "creates an environment; .ci/run runs it",
        "source .venv/bin/activate": "needs that environment; .ci/run runs it",
        "pip install": "installs packages; .ci/run runs it",
        "pytest": "would run this test recursively; .ci/run runs it",
    },
    "docs/engines.md": {
        "saledge build --plugin": "needs full TensorRT; .ci/check-tensorrt tests the plugin",
    },
    "docs/gpu.md": {
        "python -m benchmarks.gpu_check": "needs a real GPU, for 8 minutes",
        "pytest tests/kernels": "is part of this test suite",
        "cmake": "needs nvcc; .ci/check-kernels runs it",
        "ctest": "needs the CMake build; .ci/check-kernels runs it",
    },
    "docs/jetson.md": {
        "sudo": "needs root and a Jetson's system tools",
        "build/setup.sh": "installs packages; .ci/check-jetpack6 runs it",
        "source .venv/bin/activate": "needs the environment that build/setup.sh creates",
        "saledge doctor": "needs that environment; .ci/check-jetpack6 runs it there",
        "docker": "needs Docker and NVIDIA's images",
    },
    "docs/models.md": {
        "examples/train_": "trains a bundled model, for up to hours, on whole data sets",
    },
}
"""By page, the prefix of each command that is checked but not run, and the reason."""

PAGE_FIXTURES = {
    "docs/engines.md": "fast_tensorrt",
    "docs/gpu.md": "fast_tensorrt",
    "docs/jetson.md": "fast_tensorrt",
    "docs/fine-tuning.md": "tiny_recipes",
    "docs/hanet.md": "tiny_recipes",
    "docs/int8.md": "tiny_recipes",
    "docs/mcsnet.md": "tiny_recipes",
    "docs/training.md": "tiny_recipes",
}
EXPECTED_OUTPUT = {
    "README.md": r"^\(480, 512\) \(",
    "docs/gpu.md": r"^\(120, 128\)$",
    "docs/robot.md": r"^object 1: offset [-+]0\.\d\d, distance 1\.5 m$",
    "docs/streams.md": r"^back 0 0$",
}
"""By page, a pattern that its Python blocks must print."""

TINY_OPTIONS = {
    "add-depth": ["--epochs=1"],
    "bench": ["--runs=5", "--warm-up=0", "--tolerance=1e6"],
    "calibrate": ["--frames=16", "--max-drop=0.5"],
    "label": ["--epochs=1", "--size=160"],
}
"""By subcommand, appended options that shorten it, or that make its status deterministic."""


def add_tiny_options(arguments):
    options = list(TINY_OPTIONS.get(arguments[0], ()))
    if arguments[0] in ("bench", "build") and "--model" not in arguments:
        options.append("--size=160")
    if arguments[0] == "bench" and "--data" in arguments:
        options.append("--limit=2")
    if "--budget-ms" in arguments:
        options += ["--budget-ms=1e6", "--runs=100"]
    return [*arguments, *options]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_blocks(page):
    """The (language, code, line number) of each fenced block."""
    tokens = MarkdownIt().parse(read_page(page))
    return [(t.info, t.content, t.map[0] + 1) for t in tokens if t.type == "fence"]


def find_inline_code(page):
    tokens = MarkdownIt().parse(read_page(page))
    return [c.content for t in tokens for c in t.children or () if c.type == "code_inline"]


def split_commands(code):
    """The words of each command in a shell block, which may use comments, `&&` and `\\`."""
    lines = code.replace("\\\n", " ").splitlines()
    commands = (part for line in lines for part in re.sub(r"(^|\s)# .*", "", line).split("&&"))
    return [words for command in commands if (words := shlex.split(command))]


def find_unrunnable_prefix(page, words):
    prefixes = UNRUNNABLE_COMMANDS.get(page, ())
    return next((prefix for prefix in prefixes if " ".join(words).startswith(prefix)), None)


def get_subcommand(name):
    return get_command(create_app([name])).commands[name]


def check_command(words):
    """Check a command without running it: its repository files exist, and its options parse."""
    for word in words:
        if re.match(r"(build|examples|tests|benchmarks)/", word):
            assert (ROOT / word).exists(), word
    if words[0].endswith(".sh"):
        subprocess.run(["bash", "-n", ROOT / words[0]], check=True)
    if words[:2] == ["python", "-m"]:
        assert list(ROOT.glob(words[2].replace(".", "/") + "*")), words[2]
    if words[0] == "saledge" or words[:2] == ["docker", "run"]:
        name, *arguments = words[max(i for i, word in enumerate(words) if word == "saledge") + 1 :]
        get_subcommand(name).make_context(name, arguments)


def run_command(words, cli):
    assert words[0] == "saledge", f"{words} must be a saledge command or in UNRUNNABLE_COMMANDS"
    arguments, stdout_path = (words[1:-2], words[-1]) if words[-2] == ">" else (words[1:], None)
    check_command(["saledge", *arguments])  # As written, before any option is overridden.
    finished = cli(*add_tiny_options(arguments))
    assert finished.status == 0, f"{shlex.join(words)}\n{finished.out}{finished.err}"
    if stdout_path:
        Path(stdout_path).write_text(finished.out, encoding="utf-8")


def run_page(page, cli, capsys, monkeypatch):
    """Run or check each block, and return what the Python blocks printed."""
    module, printed = types.ModuleType("manual_page"), ""
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code, line_number in find_blocks(page):
        if language in ("python", "sh"):
            assert "://" not in code, f"{page}:{line_number} would connect to a URL"
        if language == "python":
            exec(compile("\n" * line_number + code, str(ROOT / page), "exec"), vars(module))
            printed += capsys.readouterr().out
        elif language == "sh":
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
            for words in split_commands(code):
                if find_unrunnable_prefix(page, words):
                    check_command(words)
                else:
                    run_command(words, cli)
        elif language == "json":
            json.loads(code)
        elif language == "toml":
            Path("target.toml").write_text(code, encoding="utf-8")
            load_target("target.toml")
        else:
            assert language == "text", f"{page}:{line_number} has the language {language!r}"
    return printed


@pytest.mark.parametrize("page", [page for page in PAGES if find_blocks(page)])
@pytest.mark.usefixtures("manual_environment")
def test_code_blocks_run(page, request, cli, capsys, monkeypatch):
    if page in PAGE_FIXTURES:
        request.getfixturevalue(PAGE_FIXTURES[page])
    printed = run_page(page, cli, capsys, monkeypatch)
    assert re.search(EXPECTED_OUTPUT.get(page, ""), printed, re.MULTILINE), printed
    if page == "README.md":
        alpha = cv2.imread("out/astronaut.png", cv2.IMREAD_UNCHANGED)[..., 3]
        assert alpha[300, 150] > 250 and alpha[20, 330] < 5


def test_an_unlisted_command_fails(cli):
    with pytest.raises(AssertionError, match="UNRUNNABLE_COMMANDS"):
        run_command(["make", "install"], cli)


def test_an_unknown_option_fails_the_check():
    with pytest.raises(Exception, match="--no-such-option"):
        check_command(["saledge", "doctor", "--no-such-option"])


@pytest.mark.parametrize("page", UNRUNNABLE_COMMANDS)
def test_every_unrunnable_prefix_is_used(page):
    blocks = [code for language, code, _ in find_blocks(page) if language == "sh"]
    prefixes = {find_unrunnable_prefix(page, words) for words in split_commands("".join(blocks))}
    assert prefixes - {None} == set(UNRUNNABLE_COMMANDS[page])


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in read_page("README.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_inline_names_paths_and_options_exist(page):
    for code in find_inline_code(page):
        if name := re.match(r"saledge(\.\w+)+", code):
            try:
                resolve_name(name[0])
            except ModuleNotFoundError as error:
                assert error.name == "torch", code
        elif re.fullmatch(r"(saledge|tests|kernels|build|benchmarks|examples|\.ci)/[\w./-]*", code):
            assert (ROOT / code).exists(), code
        elif command := re.match(r"saledge ([a-z][a-z-]*)", code):
            options = {o for p in get_subcommand(command[1]).params for o in p.opts}
            assert set(re.findall(r"(?<= )--?[a-z][\w-]*", code)) <= options, code


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"pip .*&& pytest", read_page("README.md"))[0]
    assert command in (ROOT / ".ci" / "run").read_text()


def test_install_commands_create_an_environment_with_the_pinned_python():
    version = (ROOT / ".python-version").read_text().strip()
    prefixes = re.findall(r"^(.*)pip install .*&&", read_page("README.md"), re.MULTILINE)
    assert prefixes == [f"python{version} -m venv .venv && source .venv/bin/activate && "] * 2
