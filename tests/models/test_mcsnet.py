from itertools import combinations

import pytest
import torch
from torch import nn

from saledge.core.errors import InputError
from saledge.models.blocks import DirectionalAttention
from saledge.models.registry import create_model

SMALL = {"width": 0.125}


def create_full_size_model(**config):
    with torch.device("meta"):
        return create_model("mcsnet", config)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_each_stream_is_table_1():
    model = create_full_size_model()
    for stream in (model.rgb_stream, model.svl_stream):
        convolutions = [m for m in stream.modules() if isinstance(m, nn.Conv2d)]
        assert [c.out_channels for c in convolutions] == [64] * 2 + [128] * 2 + [256] * 6 + [
            512
        ] * 3
        assert {c.kernel_size for c in convolutions} == {(3, 3)}
        assert round(count_parameters(stream) / 1e6, 1) == 9.4
    features = model.rgb_stream(torch.empty(1, 3, 128, 128, device="meta"))
    assert [x.shape[-1] for x in features] == [128, 64, 32, 16, 8]


def test_pyramids_and_activations_are_the_papers():
    model = create_full_size_model()
    for level in model.pyramids:
        branches = [branch.conv for branch in level.pyramids[0].branches]
        shapes = [(c.kernel_size[0], c.dilation[0]) for c in branches]
        assert shapes == [(1, 1), (3, 3), (3, 5), (3, 7)]
    activations = [m for m in model.modules() if isinstance(m, nn.LeakyReLU | nn.ReLU)]
    assert {getattr(m, "negative_slope", 0) for m in activations} == {0.05}


def test_directional_blocks_activate_after_every_strip():
    blocks = [m for m in create_full_size_model().modules() if isinstance(m, DirectionalAttention)]
    assert len(blocks) == 5
    for block in blocks:
        assert block.rows_first[0].conv.weight.shape == (16, 128, 1, 9)
        assert block.rows_first[1].conv.weight.shape == (1, 16, 9, 1)
        assert block.slope == block.last_slope == 0.05


def test_a_pam_runs_on_each_pair_of_levels():
    model, seen = create_model("mcsnet", SMALL).eval(), []
    for module in model.parallel:
        module.register_forward_hook(
            lambda _, pair, out: seen.append((*(x.shape[-1] for x in pair), out.shape[1]))
        )
    model(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    assert seen == [(*sides, 32) for sides in combinations([32, 16, 8, 4, 2], 2)]


@pytest.mark.parametrize("svl", [True, False])
def test_the_ablation_hides_svl_at_equal_cost(svl):
    torch.manual_seed(0)
    cues = torch.randn(2, 6, 32, 32, requires_grad=True)
    create_model("mcsnet", {**SMALL, "svl": svl}).from_cues(cues).sum().backward()
    assert bool(cues.grad[:, 3:].any()) == svl
    assert count_parameters(create_full_size_model(svl=svl)) == count_parameters(
        create_full_size_model()
    )


@pytest.mark.parametrize("config", [{"width": 0}, {"strip_length": 8}, {"channel_squeeze": 0}])
def test_an_invalid_config_is_rejected(config):
    with pytest.raises(InputError, match="mcsnet's"):
        create_model("mcsnet", config)
