"""The GPU check's own code, on the emulation. The times that it finds here mean nothing."""

import math
import os
import subprocess
import sys
import time
from functools import partial

import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import plan, process
from benchmarks.gpu_check.report import StepResult, render_report
from benchmarks.gpu_check.timing import Workload, create_row

TINY = Workload(
    frame_shape=(330, 340),
    batch=2,
    size=160,
    repeats=1,
    warm_up=0,
    photo_count=1,
    stream_frame_count=3,
)


@pytest.mark.parametrize(
    ("step", "targets"),
    [
        ("cuda", [1.0, 1.5, 5, 10_000]),
        ("transfer", []),
        ("colour", [60, 2, 2]),
        ("directional", [2] * 4),
        ("network", []),
    ],
)
def test_a_step_measures_each_of_its_targets(emulated_cuda, monkeypatch, step, targets):
    import torch

    from benchmarks.gpu_check import network_steps, pipeline_steps
    from benchmarks.gpu_check.step import measure_step

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(network_steps, "CALLS_PER_GRAPH", 1)
    monkeypatch.setattr(
        pipeline_steps, "list_bundled_models", lambda: ["hanet-lite", "mcsnet-lite"]
    )
    rows = list(measure_step(step, TINY))
    assert rows
    assert all(0 <= measurement["value"] < math.inf for measurement in rows)
    assert [r[key] for r in rows for key in ("at_most", "at_least") if key in r] == targets


@pytest.mark.parametrize("step", [("predict",), ("stream",), ("accuracy", "hanet-lite", "fp32")])
def test_a_step_compares_real_frames_with_the_cpu(emulated_cuda, step):
    from benchmarks.gpu_check.step import measure_step

    rows = list(measure_step(step[0], TINY, *step[1:]))
    assert rows
    assert all(measurement["value"] <= measurement["limits"][0] for measurement in rows)
    assert rows[0]["name"] in render_report({}, [StepResult(step[0], "passed", rows=rows)])


def test_predict_is_skipped_without_its_packages(emulated_cuda, monkeypatch, capsys):
    from benchmarks.gpu_check import step

    monkeypatch.setitem(sys.modules, "saledge.outputs.execution", None)
    assert step.main("predict") == process.SKIPPED_EXIT_STATUS
    assert "needs" in capsys.readouterr().out


def test_check_imports_only_its_documented_dependencies():
    pytest.importorskip("torch")
    others = "PIL av typer rich filelock platformdirs timm safetensors hypothesis matplotlib scipy"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({others.split()}));"
        "import pytest, benchmarks.gpu_check.step, benchmarks.gpu_check.__main__;"
        "from benchmarks.gpu_check import plan;"
        "sys.exit(pytest.main([*plan.PYTEST[1:], '--collect-only', *plan.find_test_files()]))"
    )
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", program]
    completed = subprocess.run(
        command, cwd=plan.ROOT, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout[-3000:] + completed.stderr
    assert "test_contract.py" in completed.stdout


def test_report_marks_met_and_missed_targets():
    rows = [
        create_row("fast", 0.9, "ms", at_most=1.0),
        create_row("slow", 9_500, "fps", at_least=10_000),
        create_row("plain", 12.345, "us"),
    ]
    lines = render_report({"GPU": "a|b"}, [StepResult("cuda", "passed", rows=rows)]).splitlines()
    assert "| fast | 0.9 ms | <= 1.0 ms | met |" in lines
    assert "| slow | 9,500 fps | >= 10,000 fps | MISSED |" in lines
    assert "| plain | 12.3 us |  |  |" in lines
    assert "| GPU | a\\|b |" in lines


def run_program(program, seconds=60):
    child = process.StepProcess("cuda", [sys.executable, "-c", program])
    return child.finish(time.monotonic() + seconds, keep_log=True)


@pytest.mark.parametrize(
    ("ending", "seconds", "status"),
    [
        ("pass", 60, "passed"),
        ("raise SystemExit('no')", 60, "failed"),
        (f"raise SystemExit({process.SKIPPED_EXIT_STATUS})", 60, "skipped"),
        ("import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(60)", 2, "timed out"),
    ],
)
def test_rows_are_kept_for_every_exit_status(monkeypatch, ending, seconds, status):
    monkeypatch.setattr(process, "SHUTDOWN_TIMEOUT_S", 0.5)
    result = run_program("""print('{"name": "first"}', flush=True)\n""" + ending, seconds)
    assert (result.status, result.rows) == (status, [{"name": "first"}])


def test_timed_steps_run_alone_and_a_failed_step_stops_no_other(
    emulated_cuda, monkeypatch, tmp_path
):
    log = tmp_path / "order.txt"

    def plan_jobs(step):
        wait = f"print({process.READY_LINE!r}, flush=True); sys.stdin.read()"
        program = (
            f"import sys, time; {wait if step in plan.SERIAL_STEPS else 'time.sleep(0.2)'};"
            f"open({str(log)!r}, 'a').write('{step} '); sys.exit({step == 'tests'})"
        )
        return [plan.Job(step, [sys.executable, "-c", program])]

    monkeypatch.setattr(plan, "plan_jobs", plan_jobs)
    steps = ["network", "cuda", "tests"]
    assert check.main(["-o", str(tmp_path / "report.md"), "--steps", *steps]) == 1
    assert log.read_text().split() == steps[::-1]
    report = (tmp_path / "report.md").read_text()
    assert "| tests | failed |" in report
    assert "| network | passed |" in report


def test_the_sanitizer_instruments_our_kernels_and_is_optional(monkeypatch):
    monkeypatch.setattr(plan, "find_sanitizer", lambda: None)
    assert [result.status for result in check.run_steps(["sanitizer"], 1)] == ["skipped"]
    assert {"quantise_float16", "colour_float32", "directional"} <= {*plan.find_kernel_prefixes()}
    jobs = plan.plan_jobs("sanitizer")
    assert [job.command[2] for job in jobs] == list(plan.SANITIZER_TOOLS)
    assert any(argument.endswith("test_colour.py") for argument in jobs[0].command)


def test_tensorrt_rtx_is_skipped_on_an_unsupported_gpu(emulated_cuda, monkeypatch):
    monkeypatch.setattr(check.registry, "get_unavailable_reason", lambda backend: None)
    monkeypatch.setattr(plan, "find_installed_module", lambda: plan.RTX)
    (result,) = check.run_steps(["tensorrt"], 1)
    assert (result.status, result.summary[:25]) == ("skipped", "TensorRT-RTX does not run")


def test_steps_use_the_user_engine_cache():
    result = run_program("import os; print(os.environ['SALEDGE_CACHE'])")
    assert result.summary == str(process.cache.get_cache_directory())


def test_missing_gpu_prints_an_error_and_writes_no_report(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(check.registry, "get_gpu_count", lambda: 0)
    assert check.main(["-o", str(tmp_path / "report.md")]) == 2
    assert "NVIDIA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_step_and_the_test_fixtures_run_without_platformdirs(emulated_cuda, tmp_path):
    (tmp_path / "platformdirs.py").write_text("raise ImportError('platformdirs was imported')")
    test_id = "tests/backends/gpu/test_gpu_check.py::test_steps_use_the_user_engine_cache"
    program = f"""
import sys, pytest
sys.modules["platformdirs"] = None
from benchmarks.gpu_check import __main__ as check, plan
from tests.emulation.fixtures import emulate_cupy
emulate_cupy(pytest.MonkeyPatch())
check.registry.get_gpu_count = lambda: 1
command = [sys.executable, "-m", "pytest", {test_id!r}]
plan.plan_jobs = lambda step: [plan.Job(step, command, {{"SALEDGE_CACHE": ""}})]
sys.exit(check.main(["--steps", "tests", "-o", {str(tmp_path / "report.md")!r}]))
"""
    environment = os.environ | {"SALEDGE_CACHE": "", "PYTHONPATH": str(tmp_path)}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-c", program]
    completed = subprocess.run(
        command, cwd=plan.ROOT, env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout[-3000:] + completed.stderr
