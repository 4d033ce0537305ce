import json

import cv2
import numpy as np
import pytest

from saledge.evaluation.metrics import compute_mae
from saledge.evaluation.scoring import METRICS

MASK = np.zeros((60, 80), np.uint8)
MASK[12:48, 20:60] = 255
LEVELS = {"good": 255, "$猫_^$": 204, "poor": 51}


@pytest.fixture
def data(tmp_path, photo):
    for name, level in LEVELS.items():
        small = cv2.resize(photo, (80, 60))
        for directory, pixels in (
            ("images", small),
            ("masks", MASK),
            ("maps", MASK // 255 * level),
        ):
            (tmp_path / directory).mkdir(exist_ok=True)
            cv2.imwrite(str(tmp_path / directory / f"{name}.png"), pixels)
    return tmp_path


def test_maps_are_scored_without_normalisation(cli, data):
    result = cli("eval", data, "--maps", data / "maps", "--json")
    report = json.loads(result.out)
    assert (result.status, result.err, report["images"]) == (0, "", 3)
    assert report.keys() >= METRICS.keys()
    assert report["mae"] == pytest.approx(0.3 * (0 + 0.2 + 0.8) / 3)
    assert report["iou"] == pytest.approx(2 / 3)


def test_model_score_equals_the_score_of_its_maps(cli, data, detector):
    result = cli("eval", data, "--backend", "cpu", "--size", 160, "--limit", 2, "--json")
    report = json.loads(result.out)
    assert (report["images"], report["size"], report["precision"]) == (2, 160, "fp32")
    assert report["mae"] == pytest.approx(
        compute_mae(detector(data / "images/good.png").map, MASK > 0)
    )


def test_table_is_printed_and_report_files_are_written(cli, data):
    result = cli("eval", data, "--maps", data / "maps", "-o", data / "report")
    assert "warning" not in result.err
    assert all(name in result.out for name in METRICS.values())
    saved = json.loads((data / "report/scores.json").read_text())
    assert min(saved["per_image"], key=lambda row: row["s_measure"])["name"] == "poor"
    assert saved["per_image"][-1]["mask"] == str(data / "masks/poor.png")
    assert saved["curves"]["recall"][128] == pytest.approx(2 / 3)
    for name in ("curves.png", "worst.png"):
        assert cv2.imread(str(data / "report" / name)).std() > 0


def test_resized_maps_and_alpha_maps_are_scored(cli, data):
    cv2.imwrite(str(data / "maps/good.png"), cv2.resize(MASK, None, fx=2, fy=3))
    cv2.imwrite(str(data / "maps/poor.png"), np.dstack([MASK * 0] * 3 + [MASK]))
    almost_opaque = np.dstack([MASK] * 3 + [np.full_like(MASK, 255)])
    almost_opaque[0, :, 3] = 0
    cv2.imwrite(str(data / "maps/$猫_^$.png"), almost_opaque)
    assert json.loads(cli("eval", data, "--maps", data / "maps", "--json").out)["iou"] == 1


def test_invalid_file_is_reported_and_the_rest_are_scored(cli, data):
    (data / "maps/poor.png").write_bytes(b"not a picture")
    result = cli("eval", data, "--maps", data / "maps", "--json")
    report = json.loads(result.out)
    assert (result.status, report["images"], len(report["failed"])) == (1, 2, 1)
    assert "poor.png" in result.err


def test_maps_of_0_and_1_get_a_warning(cli, data):
    for name in LEVELS:
        cv2.imwrite(str(data / f"maps/{name}.png"), MASK // 255)
    assert "no map has a level above 1" in cli("eval", data, "--maps", data / "maps").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--maps", "images"], "is coloured"),
        (["--maps", "absent"], "cannot read the directory absent"),
        (["--maps", "maps", "-o", "maps"], "holds inputs"),
        (["--maps", "maps", "--model", "mine.onnx"], "no --model"),
        (["--maps", "maps", "--size", 160], "--size"),
    ],
)
def test_invalid_argument_prints_one_error_line(cli, data, monkeypatch, arguments, message):
    monkeypatch.chdir(data)
    result = cli("eval", ".", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
