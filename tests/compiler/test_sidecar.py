import json

import numpy as np
import pytest

import saledge
from saledge.compiler.sidecar import BuildRecord, SavedEngine, read_engine, write_engine
from saledge.core.errors import InputError, ModelError
from saledge.core.model_info import ModelInfo

ENGINE = SavedEngine(
    ModelInfo("mcsnet-lite", {"widths": [1, 2]}, ("image",), (32, 64), 64),
    BuildRecord(32, 1, "fp16", False, "a GPU", "8.9", "tensorrt", "10.3.0", "0.1.0"),
    b"a plan",
    np.arange(32 * 32).astype(np.uint8).reshape(32, 32),
)


@pytest.fixture
def path(tmp_path):
    write_engine(ENGINE, tmp_path / "model.engine")
    return tmp_path / "model.engine"


def test_engine_file_is_the_raw_plan_and_round_trips(path):
    assert path.read_bytes() == ENGINE.plan
    assert read_engine(path) == ENGINE
    np.testing.assert_array_equal(read_engine(path).expected_map, ENGINE.expected_map)


def test_truncated_engine_and_missing_sidecar_raise(path):
    path.write_bytes(ENGINE.plan[:-1])
    with pytest.raises(ModelError, match="is truncated"):
        saledge.load(path)
    path.with_suffix(".engine.json").unlink()
    with pytest.raises(ModelError, match=r"model\.engine\.json is missing"):
        saledge.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2, "new_key": 1}, "format version 2"),
        ({"probe_answer": "AAAA"}, "corrupt probe_answer"),
        ({"build": {}}, "'size' is missing"),
        ({"model": {}}, "no saledge metadata"),
    ],
)
def test_a_bad_sidecar_is_rejected(path, change, message):
    sidecar = path.with_suffix(".engine.json")
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        read_engine(path)


@pytest.mark.parametrize("option", [{"size": 64}, {"precision": "fp32"}, {"backend": "cpu"}])
def test_options_that_the_engine_cannot_meet_are_rejected(path, option):
    with pytest.raises(InputError, match="engine in fp16 at size 32"):
        saledge.load(path, **option)
