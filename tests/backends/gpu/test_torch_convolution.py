"""The folded convolutions, depthwise.cu among them, against the layers that they replace."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from saledge.backends.gpu.torch_convolution import (  # noqa: E402
    DepthwiseConvolution,
    LibraryConvolution,
    build_convolution,
)
from saledge.models.blocks import ConvNormAct, create_activation, upsample  # noqa: E402
from tests.backends.gpu.random_layers import assert_close_in_fp16, fold_and_compare  # noqa: E402


@pytest.mark.parametrize("kernel", [1, 3])
@torch.no_grad()
def test_terms_are_added_before_the_activation(gpu, torch_device, kernel):
    torch.manual_seed(0)
    conv = nn.Conv2d(72, 40, kernel, padding=kernel // 2)
    inputs = [torch.randn(shape) for shape in ((2, 72, 6, 6), (2, 40, 6, 6), (2, 40, 3, 3))]
    expected = (conv(inputs[0]) + inputs[1] + upsample(inputs[2])).relu()
    layer = build_convolution(conv.to(torch_device), nn.ReLU(), gpu).half()
    assert_close_in_fp16(layer(*(x.to(torch_device).half() for x in inputs)), expected)


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (3, 24, 7, 10), (2, 136, 6, 3)], ids=str)
@pytest.mark.parametrize(
    ("kernel", "stride", "act"),
    [
        (3, 1, create_activation(0)),
        (3, 2, create_activation(1)),
        (5, 1, create_activation(0.1)),
        (5, 2, nn.Hardswish()),
    ],
)
def test_depthwise_layers_match(gpu, torch_device, shape, kernel, stride, act):
    layer = ConvNormAct(shape[1], shape[1], kernel, stride=stride, groups=shape[1], act=act)
    assert isinstance(fold_and_compare(layer, [shape], gpu, torch_device), DepthwiseConvolution)


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (16, {"kernel": 1, "groups": 2}),
        (16, {"groups": 16, "dilation": 2}),
        (16, {"groups": 16, "kernel": (1, 3)}),
        (16, {"groups": 16, "act": nn.SiLU()}),
        (16, {"kernel": 1, "act": nn.SiLU()}),
        (256, {}),
        (640, {"kernel": 1}),
    ],
    ids=str,
)
def test_other_layers_stay_on_the_libraries(gpu, torch_device, channels, options):
    layer = ConvNormAct(channels, channels, **options)
    folded = fold_and_compare(layer, [(1, channels, 3, 3)], gpu, torch_device)
    assert isinstance(folded, LibraryConvolution)
