import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import saledge
from saledge.cli.app import main
from saledge.core.errors import ModelError
from tests.int8_models import build_tiny_model, draw_scene, write_samples


@pytest.fixture(scope="module")
def calibrated_directory(tmp_path_factory):
    """A directory with model.onnx, footage/ and ranges.json, all in INT8."""
    directory = tmp_path_factory.mktemp("int8")
    onnx.save(build_tiny_model(), directory / "model.onnx")
    paths = [
        directory / "model.onnx",
        write_samples(directory / "footage", 60),
        directory / "ranges.json",
    ]
    model, footage, out = map(str, paths)
    assert main(["calibrate", model, footage, "-o", out, "--frames=16", "--max-drop=0.5"]) == 0
    return directory


@pytest.fixture
def run_calibrate(cli, calibrated_directory, tmp_path):
    def run_command(
        *options, model=calibrated_directory / "model.onnx", data=calibrated_directory / "footage"
    ):
        out = tmp_path / "out.json"
        out.unlink(missing_ok=True)
        result = cli("calibrate", model, data, "-o", out, "--frames=16", *options)
        return result, json.loads(out.read_text()) if out.exists() else None

    return run_command


def load_int8_detector(calibrated_directory, **options):
    options = {
        "calibration": calibrated_directory / "ranges.json",
        "model": calibrated_directory / "model.onnx",
    } | options
    return saledge.load(backend="cpu", precision="int8", **options)


def test_int8_detector_from_the_table_matches_fp32(calibrated_directory):
    fp32_detector, detector = (
        saledge.load(calibrated_directory / "model.onnx", backend="cpu"),
        load_int8_detector(calibrated_directory),
    )
    frame = draw_scene(500)[0]
    assert detector.precision == "int8"
    assert 0 < np.abs(detector(frame).map - fp32_detector(frame).map.astype(int)).mean() < 5


def test_tighter_budget_keeps_more_float_layers_and_holds_at_each_size(
    run_calibrate, calibrated_directory
):
    loose_table = json.loads((calibrated_directory / "ranges.json").read_text())
    assert loose_table["float_layers"] == []
    budget = 0.6 * max(loose_table["measured"]["at_32"].values())
    _, table = run_calibrate(f"--max-drop={budget}", "--min-int8=0.01", "--size=32", "--size=64")
    assert table["float_layers"]
    assert table["sizes"] == [32, 64]
    assert max(*table["measured"]["at_32"].values(), *table["measured"]["at_64"].values()) <= budget


def test_missed_budget_reports_the_excess_and_writes_only_the_report(run_calibrate, tmp_path):
    result, table = run_calibrate("--max-drop=0.0001")
    assert (result.status, table) == (1, None)
    assert "misses its budget by 0.00" in result.err
    assert "Budget missed" in (tmp_path / "out.missed.html").read_text()
    assert len(list(tmp_path.iterdir())) == 1


def test_missed_budget_keeps_an_earlier_table_and_report(cli, calibrated_directory, tmp_path):
    earlier = {
        name: (calibrated_directory / name).read_bytes() for name in ("ranges.json", "ranges.html")
    }
    for name, contents in earlier.items():
        (tmp_path / name).write_bytes(contents)
    options = "-o", tmp_path / "ranges.json", "--frames=16", "--max-drop=0"
    assert (
        "misses"
        in cli(
            "calibrate",
            calibrated_directory / "model.onnx",
            calibrated_directory / "footage",
            *options,
        ).err
    )
    assert earlier == {name: (tmp_path / name).read_bytes() for name in earlier}


def test_report_does_not_replace_a_foreign_html_file(run_calibrate, tmp_path):
    (tmp_path / "out.html").write_text("<title>Notes</title>")
    assert "would replace" in run_calibrate("--max-drop=0.5")[0].err
    assert (tmp_path / "out.html").read_text() == "<title>Notes</title>"


def test_unwritable_output_fails_before_the_search(run_calibrate, calibrated_directory):
    result, _ = run_calibrate("-o", calibrated_directory / "model.onnx" / "ranges.json")
    assert result.err.startswith("error: cannot write")


def test_the_table_depends_on_neither_file_names_nor_threads(
    run_calibrate, calibrated_directory, tmp_path
):
    renamed = tmp_path / "renamed"
    renamed.mkdir()
    for index, path in enumerate(sorted((calibrated_directory / "footage").iterdir())):
        (renamed / f"{index * 37 % 60}.png").write_bytes(path.read_bytes())
    run_calibrate("--max-drop=0.5", "--threads=3", data=renamed)
    assert (tmp_path / "out.json").read_bytes() == (
        calibrated_directory / "ranges.json"
    ).read_bytes()


def test_rgbd_set_with_masks_is_evaluated_by_s_measure(
    run_calibrate, calibrated_directory, tmp_path
):
    model = tmp_path / "rgbd.onnx"
    onnx.save(build_tiny_model(depth=True), model)
    data = write_samples(tmp_path / "set", 16, masks=True, depths=True)
    _, table = run_calibrate("--max-drop=0.05", model=model, data=data)
    assert table["measured"]["measure"] == "drop in S-measure"
    pair = data / "images" / "000.png", data / "depths" / "000.png"
    int8_map = load_int8_detector(
        calibrated_directory, model=model, calibration=tmp_path / "out.json"
    )(*pair).map
    assert np.abs(int8_map - saledge.load(model, backend="cpu")(*pair).map.astype(int)).mean() < 5


def test_file_names_are_escaped_in_the_report(run_calibrate, tmp_path):
    data = write_samples(tmp_path / "<u>R&D", 16)
    for path in list(data.iterdir()):
        path.rename(data / f'<em title="x">{path.name}')
    run_calibrate("--max-drop=0.5", data=data)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert not {"u", "em"} & set(tags)
    assert tags.count("img") == 4 * 4
    for expected in ('<em title="x">0', "<u>R&D", "minmax", "entropy", "depthwise", "100.0% of"):
        assert expected in "".join(texts)


def test_a_table_for_another_model_or_size_is_an_error(calibrated_directory, tmp_path):
    onnx.save(build_tiny_model(seed=1), tmp_path / "other.onnx")
    with pytest.raises(ModelError, match="made for another model"):
        load_int8_detector(calibrated_directory, model=tmp_path / "other.onnx")
    with pytest.raises(ModelError, match="made for size 32, not 64"):
        load_int8_detector(calibrated_directory, size=64)
    with pytest.raises(ModelError, match="saledge calibrate MODEL"):
        load_int8_detector(calibrated_directory, calibration=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade saledge"),
        ({"format_version": None}, "not a range table"),
        ({"float_layer": []}, "did you mean 'float_layers'"),
        ({"float_layers": ["stern"]}, "'stern' in float_layers"),
        ({"ranges": {}}, "does not fit"),
        ({"ranges": {"sum": [0, float("nan")]}}, "must be finite"),
        ({"gains": {"swished": [1, 2]}}, "does not fit"),
        ({"gains": {"swished": [0]}}, "above 0"),
    ],
)
def test_corrupt_table_is_rejected(calibrated_directory, tmp_path, change, message):
    corrupt_path = tmp_path / "corrupt.json"
    corrupt_path.write_text(
        json.dumps(json.loads((calibrated_directory / "ranges.json").read_text()) | change)
    )
    with pytest.raises(saledge.SaledgeError, match=message):
        load_int8_detector(calibrated_directory, calibration=corrupt_path)


def test_tables_and_recipes_with_bom_and_crlf_load(run_calibrate, calibrated_directory, tmp_path):
    table, recipe = tmp_path / "saved.json", tmp_path / "recipe.toml"
    table.write_text(
        (calibrated_directory / "ranges.json").read_text(), encoding="utf-8-sig", newline="\r\n"
    )
    recipe.write_text('methods = ["entropy"]\nmax_drop = 1\n', encoding="utf-8-sig", newline="\r\n")
    assert load_int8_detector(calibrated_directory, calibration=table).precision == "int8"
    assert run_calibrate("--recipe", recipe)[1]["method"] == "entropy"


def test_a_recipe_may_keep_layers_in_float(run_calibrate, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('keep_float = ["strip"]')
    assert run_calibrate("--recipe", recipe, "--max-drop=1")[1]["float_layers"] == ["strip"]
    assert "lower --min-int8" in run_calibrate("--recipe", recipe, "--min-int8=1")[0].err
    recipe.write_text('keep_float = ["stripe"]')
    assert "'stripe'" in run_calibrate("--recipe", recipe)[0].err


@pytest.mark.parametrize(
    "option",
    ["--frames=3", "--max-drop=-1", "--min-int8=80", "--size=33", "--threads=0", "-ox.onnx"],
)
def test_invalid_option_prints_one_error_line(run_calibrate, option):
    result, _ = run_calibrate(option)
    assert result.status == 1
    assert result.err.splitlines()[-1].startswith("error: ")


def test_calibrating_needs_no_pytorch(calibrated_directory, tmp_path):
    code = "import sys; sys.modules['torch'] = None; import saledge.cli.app as a; a.main()"
    arguments = [
        calibrated_directory / "model.onnx",
        calibrated_directory / "footage",
        "-o",
        tmp_path / "r.json",
        "--frames=16",
    ]
    subprocess.run(
        [sys.executable, "-c", code, "calibrate", *arguments, "--max-drop=0.5"], check=True
    )
    assert (tmp_path / "r.json").read_bytes() == (calibrated_directory / "ranges.json").read_bytes()
