import pytest

from saledge.compiler.targets import list_bundled_targets, load_target, select_target
from saledge.core.errors import InputError

MINIMAL = 'description = "mine"\ncompute_capability = "8.9"\n'


@pytest.mark.parametrize("name", list_bundled_targets())
def test_each_bundled_target_is_selected_for_its_device(name):
    target = load_target(name)
    board = f"NVIDIA Jetson {target.board} Developer Kit" if target.board else ""
    assert select_target(target.compute_capability, board) == target


def test_an_unnamed_orin_gets_the_smallest_workspace_and_an_unknown_gpu_the_defaults():
    assert select_target("8.7") == load_target("orin-nano")
    assert select_target("10.0").compute_capability == "10.0"


def test_file_with_bom_and_crlf_loads(tmp_path):
    (tmp_path / "t.toml").write_bytes(MINIMAL.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_target(tmp_path / "t.toml").description == "mine"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "workspace_mb = 64", "did you mean 'workspace_mib'"),
        (MINIMAL + "workspace_mib = -1", r"workspace_mib must be in \[16, .*got -1"),
        (MINIMAL + "optimization_level = 6", r"in \[0, 5\], got 6"),
        (MINIMAL + "format_version = 2\nnew_key = 1", "format version 2"),
        (MINIMAL.replace("8.9", "sm_89"), 'must look like "8.9"'),
    ],
)
def test_invalid_settings_raise(tmp_path, text, message):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_target(tmp_path / "t.toml")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match=r"orin-nano.*rtx-40"):
        load_target("rtx40")
