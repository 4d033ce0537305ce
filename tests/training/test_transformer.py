"""Training mcsnet-vit: recipe variants, layer-wise learning rates and simulated INT8."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from saledge.calibration.ranges import find_candidates
from saledge.compiler.graph import build_static_graph
from saledge.compiler.int8.equalise import equalise_channels
from saledge.compiler.int8.network import LinearLayer, Network
from saledge.compiler.int8.qdq import insert_qdq
from saledge.compiler.int8.table import RangeTable, write_ranges
from saledge.core.errors import InputError
from saledge.core.model_file import open_model
from saledge.core.onnx_session import create_session
from saledge.models.registry import create_model
from saledge.models.weights import load_model
from saledge.training import loop, qat
from saledge.training.hardware import use_hardware
from saledge.training.recipe import load_recipe
from saledge.training.state import TrainingState
from tests.int8_models import create_feeds


def test_fine_tune_selects_its_variant_and_resumes_without_the_parent(
    small_vit, labelled_directory, tmp_path
):
    parent, recipe = tmp_path / "parent.onnx", load_recipe("fine-tune")
    shutil.copy(small_vit[1], parent)
    variant = recipe.variants["mcsnet-vit"] | {"train_sizes": [[64]]}
    recipe = replace(recipe, start_from=str(parent), epochs=1, variants={"mcsnet-vit": variant})
    loop.train_model(recipe, labelled_directory, tmp_path / "run")
    parent.unlink()
    loop.train_model(replace(recipe, epochs=2), labelled_directory, tmp_path / "run")
    tuned, info = load_model(tmp_path / "run" / loop.LAST_CHECKPOINT)
    assert (info.architecture, info.provenance["recipe"]["layer_decay"]) == ("mcsnet-vit", 0.85)
    assert (info.sizes, info.default_size) == ((64, 96), 64)
    before, after = (
        x.backbone.blocks[0].mlp.fc1.weight for x in (load_model(small_vit[1])[0], tuned)
    )
    assert 0 < (after - before).abs().max() < 0.001


def test_a_recipe_without_a_variant_for_the_architecture_only_loses_its_variants():
    recipe = load_recipe("fine-tune")
    assert recipe.select_variant("mcsnet-lite") == replace(recipe, variants={})


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"epochs": 3}, "must not set .*epochs"),
        ({"layer_decay": 0}, r"layer_decay must be in \(0, 1\]"),
        ({"layer_decai": 1}, "variants.mcsnet-vit: unknown key 'layer_decai'"),
    ],
)
def test_an_invalid_variant_is_rejected(variant, message):
    with pytest.raises(InputError, match=message):
        replace(load_recipe("fine-tune"), variants={"mcsnet-vit": variant})


def test_the_learning_rate_decays_by_block_and_embeddings_have_no_weight_decay():
    model = create_model("mcsnet-vit", {"embed_dim": 64, "feature_layers": [2]})
    with use_hardware() as hardware:
        state = TrainingState(model, load_recipe("mcsnet-vit"), None, hardware)
    settings = {
        id(parameter): (group["peak"], group["weight_decay"])
        for group in state.optimizer.param_groups
        for parameter in group["params"]
    }
    expected = {
        "head.weight": (1e-3, 0.05),
        "backbone.norm.weight": (1e-4, 0),
        "backbone.blocks.2.mlp.fc1.weight": (1e-4, 0.05),
        "backbone.blocks.1.ls1.gamma": (0.85e-4, 0),
        "backbone.pos_embed": (0.85**2 * 1e-4, 0),
    }
    for name, values in expected.items():
        assert settings[id(model.get_parameter(name))] == pytest.approx(values)


def test_simulated_int8_linear_layers_have_the_error_of_the_qdq_graph(small_vit, tmp_path):
    path, frames = small_vit[1], create_feeds(4, 64)
    network = Network(build_static_graph(open_model(path).graph, 64))
    candidates = find_candidates(network, lambda: frames)
    # Halved ranges clip, which gives both an error far above the weights' rounding.
    ranges = {
        name: (low / 2, high / 2) for name, (low, high) in candidates.ranges["minmax"].items()
    }
    convolutions = tuple(x.name for x in network.layers if not isinstance(x, LinearLayer))
    table = RangeTable("", (64,), "minmax", convolutions, ranges, candidates.gains)
    write_ranges(table, tmp_path / "ranges.json")
    graph = insert_qdq(Network(equalise_channels(network, table.gains)), ranges, convolutions)
    expected = create_session(graph).run(None, frames[0])[0]
    model, image = load_model(path)[0].requires_grad_(False), torch.from_numpy(frames[0]["image"])
    float_error = np.abs(model(image).numpy() - expected).mean()
    qat.simulate_int8(model, path, tmp_path / "ranges.json")
    assert np.abs(model(image).numpy() - expected).mean() < float_error / 4
