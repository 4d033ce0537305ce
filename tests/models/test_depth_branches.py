"""hanet-lite's two depth branches, and their input planes."""

import zlib

import pytest
import torch

from saledge.core.model_info import ModelInfo
from saledge.models import depth_planes
from saledge.models.registry import create_model

BRANCHES = ["features", "layers"]


def create_deterministic_model(config):
    """The same weights for the same names and shapes, in whatever order they are made."""
    model = create_model("hanet-lite", config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        values = torch.arange(weight.numel()).double().square().add(zlib.crc32(name.encode())).sin()
        scale = (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.1
        weight.copy_(values.view_as(weight) * scale + name.endswith("norm.weight"))
    return model


def create_scene():
    """A (1, 2, 64, 64) depth of ground that nears the camera, and a square that stands on it."""
    depth, square = torch.ones(1, 2, 64, 64), torch.zeros(1, 1, 64, 64)
    depth[:, 0] = torch.linspace(2, -2.5, 64)[:, None]
    square[..., 8:24, 24:40] = 1
    depth[:, :1][square > 0] = 0.25
    return depth, square


def compute_logits(model, depth):
    return model.logits(create_scene()[1].expand(1, 6, -1, -1), depth)[0]


def test_a_new_model_has_the_layers_branch():
    assert create_model("hanet-lite").config.branch == "layers"


def test_a_version_1_model_without_a_branch_keeps_its_output():
    stored = ModelInfo("hanet-lite", {}, ("image", "depth"), (64,), 64, format_version=1)
    config = ModelInfo.from_metadata(stored.to_metadata(), "model.onnx").config
    actual = compute_logits(create_deterministic_model(config), create_scene()[0])[
        0, 0, 10::16, 31
    ].tolist()
    assert actual == pytest.approx([0.3856, 0.7524, 0.3873, 0.7728], abs=2e-3)


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_output_depends_on_depth_but_not_on_its_polarity(branch):
    model, depth = create_deterministic_model({"branch": branch}), create_scene()[0]
    inverted = depth * torch.tensor([-1, 1])[:, None, None]
    torch.testing.assert_close(
        compute_logits(model, inverted), compute_logits(model, depth), atol=1e-4, rtol=0
    )
    assert (compute_logits(model, depth.flip(2)) - compute_logits(model, depth)).abs().max() > 0.01


@pytest.mark.parametrize("branch", BRANCHES)
def test_without_valid_depth_the_output_is_the_trunks(branch):
    model, trunk = (
        create_deterministic_model({"branch": branch}),
        create_model("mcsnet-lite").eval(),
    )
    trunk.load_state_dict(model.state_dict(), strict=False)
    assert torch.equal(
        compute_logits(model, torch.zeros(1, 2, 64, 64)), compute_logits(trunk, None)
    )


def test_the_boundary_step_is_negative_even_if_most_of_the_scene_is_nearer():
    depth, square = create_scene()
    assert depth_planes.compute_object_depth(depth, square) > 0
    assert depth_planes.compute_boundary_step(depth, square) < -0.1


def test_layer_scores_complete_an_object_and_exclude_background_and_holes():
    square = create_scene()[1]
    depth = torch.cat([1 - 3 * square, torch.ones_like(square)], 1)
    depth[..., 56:, :] = 0
    saliency = square.clone()
    saliency[..., 14:18, 30:34] = 0
    saliency[..., 8:24, 40:44] = 1
    for scores in depth_planes.compute_layer_scores(depth, saliency):
        assert scores[..., 14:18, 30:34].min() > 0.7
        assert scores[..., 8:24, 40:44].max() < -0.6
        assert not scores[..., 56:, :].any()
