"""Files written by commit 5246ed4 still open. They must never be regenerated.

`recipe.toml` trained `last.safetensors` on twelve images named 00 to 11. The model file, the range
table, the sidecar and the bench report are of that run. The engine's plan is a placeholder.
"""

from pathlib import Path

import pytest

import saledge
from saledge.benchmarking.report import BenchReport
from saledge.compiler.sidecar import read_engine
from saledge.compiler.targets import load_target
from saledge.core.model_file import open_model

DIRECTORY = Path(__file__).parents[1] / "stored_files" / "format_1"
MODEL = DIRECTORY / "model.onnx"
ORIGINAL_MAP_MEAN = 116.94


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.1), ({"precision": "int8", "calibration": DIRECTORY / "ranges.json"}, 2)],
    ids=["fp32", "int8"],
)
def test_the_model_file_and_its_range_table_give_the_original_map(options, tolerance, photo_path):
    with saledge.load(MODEL, backend="cpu", **options) as detector:
        assert detector(photo_path).map.mean() == pytest.approx(ORIGINAL_MAP_MEAN, abs=tolerance)


def test_the_sidecar_holds_the_metadata_of_the_model_file():
    engine = read_engine(DIRECTORY / "model.engine")
    assert (engine.info, engine.build.precision) == (open_model(MODEL).info, "fp16")


def test_the_target_opens():
    assert load_target(DIRECTORY / "target.toml").compute_capability == "8.9"


def test_the_bench_report_opens():
    assert BenchReport.read(DIRECTORY / "bench.json").results[0].configuration.size == 32
