from functools import partial

import pytest
import torch

from saledge.core.errors import InputError
from saledge.models.inception import InceptionResNet
from saledge.models.registry import create_model
from saledge.models.res2net import Res2Net

SMALL = {"width": 0.125}


def create_full_size_model(**config):
    with torch.device("meta"):
        return create_model("hanet", config)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_layers_keep_their_resolution_and_channels_are_reduced_by_eight():
    model = create_full_size_model()
    layers = model.backbone(torch.empty(2, 3, 224, 224, device="meta"))
    assert [x.shape[1:3] for x in layers] == [(256, 224), (512, 112), (1024, 56), (2048, 28)]
    assert [reduce.conv.out_channels for reduce in model.reduce] == [32, 64, 128, 256]


def test_backbone_is_timms_res2net_50_without_the_early_downsampling(monkeypatch):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    reference = timm.create_model("res2net50_26w_4s", zero_init_last=False).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: reference)
    model = Res2Net(1).eval()
    model.load_pretrained("res2net50_26w_4s")
    reference.conv1.stride, reference.maxpool = (1, 1), torch.nn.Identity()
    rgb = torch.randn(1, 3, 16, 24)
    with torch.no_grad():
        torch.testing.assert_close(model(rgb)[-1], reference.forward_features(rgb))
    assert count_parameters(model) == count_parameters(reference) - count_parameters(reference.fc)
    with pytest.raises(InputError, match="at width 1"):
        Res2Net(0.125).load_pretrained("res2net50_26w_4s")


def test_depth_branch_is_the_inception_stem_and_five_blocks():
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        stem = timm.create_model("inception_v4").features[:6]
        assert count_parameters(InceptionResNet(3, 1, 5).stem) == count_parameters(stem)
    model = create_full_size_model()
    assert len(model.depth_branch.blocks) == 5
    assert model.depth_branch(torch.empty(2, 2, 224, 224, device="meta")).shape[1:3] == (384, 112)
    assert count_parameters(model.depth_branch) < count_parameters(model.backbone) / 10


def test_the_ablation_drops_layers_2_to_4_and_the_rgb_map():
    model = create_full_size_model(rgb_attention=False)
    assert len(model.backbone.layers) == len(model.reduce) == 1
    assert model.decoder is None


@pytest.mark.parametrize(
    ("combine", "expected"), [("logit_sum", 0.75), ("product", 0.375), ("mean", 0.625)]
)
def test_the_two_maps_combine_as_named(combine, expected):
    model = create_model("hanet", {**SMALL, "combine": combine})
    logits = partial(torch.full, dtype=torch.float32)
    model.decoder.forward = lambda levels: logits((1, 1, 4, 4), 3).log()
    model.depth_head.forward = lambda features: logits((1, 1, 2, 2), 0)
    hybrid = model.attention([], torch.zeros(1, 2, 4, 4))
    torch.testing.assert_close(hybrid, logits((1, 1, 4, 4), expected))


def test_missing_depth_is_rejected():
    with pytest.raises(InputError, match="needs a depth map"):
        create_model("hanet", SMALL)(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
