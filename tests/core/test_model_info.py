from dataclasses import replace

import pytest

from saledge.core.errors import InputError, ModelError
from saledge.core.model_info import ModelInfo

INFO = ModelInfo("mcsnet-lite", {"svl": True}, ("image",), (192, 320), 320)
VERSION_1 = """{"architecture": "mcsnet-lite", "config": {"svl": true}, "inputs": ["image"],
"sizes": [192, 320], "default_size": 320, "provenance": {},
"resize": "supersampled-bilinear-stretch", "mean": [0.485, 0.456, 0.406, 0.35, 0.52, 0.46],
"std": [0.229, 0.224, 0.225, 0.25, 0.25, 0.23], "format_version": 1}"""


def test_version_1_and_current_metadata_both_parse():
    assert ModelInfo.from_metadata({"saledge": VERSION_1}, "m.onnx") == INFO
    assert ModelInfo.from_metadata(INFO.to_metadata(), "m.onnx") == INFO


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, r"m\.onnx has no saledge metadata"),
        ({"saledge": "[]"}, "no saledge metadata"),
        (replace(INFO, format_version=3).to_metadata(), "format version 3.*upgrade saledge"),
    ],
)
def test_foreign_and_newer_files_are_rejected(metadata, message):
    with pytest.raises(ModelError, match=message):
        ModelInfo.from_metadata(metadata, "m.onnx")


def test_only_a_listed_size_can_be_picked():
    assert (INFO.pick_size(None), INFO.pick_size(192)) == (320, 192)
    with pytest.raises(InputError, match="one of 192, 320"):
        INFO.pick_size(200)
