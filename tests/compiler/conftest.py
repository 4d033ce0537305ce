from functools import cache

import pytest

from saledge.core.model_file import find_model, list_bundled_models
from saledge.core.model_info import ModelInfo
from tests.models.small_configs import SMALL_CONFIGS


@pytest.fixture(scope="session")
def model_path(tmp_path_factory, request):
    """Gives an architecture's bundled file, or else exports it with random weights, once."""

    @cache
    def find(name):
        if name == "mcsnet-vit":  # The bundled file takes seconds for each compilation.
            return request.getfixturevalue("small_vit")[1]
        if name in list_bundled_models():
            return find_model(name)
        from saledge.models.export import export_model
        from saledge.models.registry import create_model

        config = SMALL_CONFIGS[name]
        model, path = create_model(name, config), tmp_path_factory.mktemp("model") / f"{name}.onnx"
        inputs = ("image", "depth") if model.needs_depth else ("image",)
        export_model(model, ModelInfo(name, config, inputs, (64,), 64), path)
        return path

    return find
