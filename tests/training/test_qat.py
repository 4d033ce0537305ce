from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

import saledge
from saledge.calibration.recipe import CalibrationRecipe
from saledge.compiler.int8 import graphs, qdq
from saledge.compiler.int8.table import read_ranges
from saledge.core.errors import InputError
from saledge.core.model_file import open_model
from saledge.core.model_info import ModelInfo
from saledge.core.onnx_session import create_session
from saledge.models import registry
from saledge.models.base import SaliencyModel
from saledge.models.blocks import ConvNormAct
from saledge.models.weights import load_model, write_tensors
from saledge.training import loop, qat
from saledge.training.recipe import Recipe, load_recipe
from tests.int8_models import create_feeds, write_samples


@dataclass(frozen=True)
class NoConfig:
    pass


class SmallModel(SaliencyModel):
    architecture, config_type = "small", NoConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.Sequential(
            ConvNormAct(6, 8, act=nn.Hardswish()), ConvNormAct(8, 8, groups=8), nn.Conv2d(8, 1, 1)
        )

    def logits(self, cues, depth=None):
        return [self.layers(cues)]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """The directory of a finished run."""
    root = tmp_path_factory.mktemp("qat")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.ARCHITECTURES, "small", SmallModel)
        torch.manual_seed(0)
        model, start = SmallModel(NoConfig()), root / "start.safetensors"
        model.layers[2].weight.data *= 10
        info = ModelInfo("small", {}, ("image",), (32,), 32)
        write_tensors(start, model.state_dict(), info.to_metadata())
        quantize = CalibrationRecipe(max_drop=0.5, min_int8=1)
        recipe = Recipe("small", ((32,),), 2, start_from=str(start), quantize=quantize)
        data = write_samples(root / "data", 40, masks=True)
        with pytest.raises(InputError, match="there are 4, not 16"):
            loop.train_model(recipe, data, root / "run")
        loop.train_model(replace(recipe, batch_size=4, validation_share=0.4), data, root / "run")
        yield root / "run"


def test_a_run_binds_its_initial_range_table_to_the_new_weights(run_directory, photo):
    before, after = (read_ranges(run_directory / name) for name in (qat.START_RANGES, qat.RANGES))
    assert before.model_sha256 != after.model_sha256
    assert (before.ranges, before.gains) == (after.ranges, after.gains)
    options = {"backend": "cpu", "precision": "int8", "calibration": run_directory / qat.RANGES}
    quantized, exact = (
        saledge.load(run_directory / qat.MODEL, **options),
        saledge.load(run_directory / qat.MODEL),
    )
    assert np.abs(quantized(photo).map - exact(photo).map.astype(int)).mean() < 5


def test_the_ranges_come_from_training_images_and_the_loss_from_validation_images(run_directory):
    for name in (qat.START_RANGES, qat.RANGES):
        measured = read_ranges(run_directory / name).measured
        assert (measured["calibration_frames"], measured["held_out_frames"]) == (24 * 3 // 4, 16)


def test_training_rounds_as_the_graph_does_and_gradients_pass(run_directory, monkeypatch):
    def round_to_nearest(weight):
        steps = np.abs(weight).max((1, 2, 3), keepdims=True) / 127
        return np.rint(weight / steps).astype(np.int8), steps.ravel()

    # The simulation leaves out FP16, in tensors and steps, and the choice of a weight's neighbour.
    monkeypatch.setattr(graphs, "convert_to_fp16", lambda graph: graph)
    monkeypatch.setattr(qdq, "quantize_weight", round_to_nearest)
    graph = graphs.build_tensorrt_graph(
        open_model(run_directory / qat.MODEL).graph, 32, run_directory / qat.RANGES
    )
    model, image = (
        load_model(run_directory / qat.MODEL)[0],
        torch.from_numpy(create_feeds(1)[0]["image"]),
    )
    expected = create_session(graph).run(None, {"cues": model.colour(image).numpy()})[0]
    keys, exact = list(model.state_dict()), model(image).detach().numpy()

    qat.simulate_int8(model, run_directory / qat.MODEL, run_directory / qat.RANGES)
    simulated = model(image)
    simulated.sum().backward()
    assert (
        np.abs(simulated.detach().numpy() - expected).mean() < np.abs(exact - expected).mean() / 20
    )
    assert list(model.state_dict()) == keys
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_the_bundled_recipe_quantizes_a_trained_model():
    recipe = load_recipe("mcsnet-lite-qat")
    assert recipe.quantize.min_int8 == 0.95
    with pytest.raises(InputError, match="start_from"):
        replace(recipe, start_from=None)
