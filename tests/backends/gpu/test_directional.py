"""The fused kernel against its plain definition, the PyTorch block."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from saledge.backends.gpu.directional import fuse_directional, pack_block  # noqa: E402
from saledge.backends.gpu.directional_kernel import DirectionalKernel  # noqa: E402
from saledge.compiler.directional import PLUGIN_NAME, insert_plugin_nodes  # noqa: E402
from saledge.compiler.engine_graph import engine_graph  # noqa: E402
from saledge.compiler.graph import get_constants  # noqa: E402
from saledge.core.model_file import open_model  # noqa: E402
from saledge.models.blocks import DirectionalAttention  # noqa: E402
from saledge.models.registry import create_model  # noqa: E402
from saledge.models.weights import load_model  # noqa: E402


def create_random_block(channels, hidden, length, slopes=(0.1, 0.3)):
    torch.manual_seed(0)
    block = DirectionalAttention(channels, hidden, length, *slopes).eval().requires_grad_(False)
    for layer in block.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(1, 3), layer.running_var.uniform_(0.5, 2)
            layer.bias.normal_(0, 0.5), layer.running_mean.normal_(0, 0.2)
    return block


def run_kernel(gpu, block, x):
    packed = pack_block(block)
    features = x.permute(0, 2, 3, 1).numpy()
    arrays = [*map(gpu.upload, (features, packed.filters, packed.parameters))]
    arrays.append(gpu.allocate(features.shape, np.float16))
    kernel = DirectionalKernel(gpu, *packed.filters.shape[2:4])
    kernel([array.address for array in arrays], x.shape, gpu.stream)
    return gpu.download(arrays[-1]).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("shape", "hidden", "length", "slopes"),
    [
        ((1, 32, 20, 20), 8, 7, (0, 1)),  # mcsnet-lite at 160
        ((2, 64, 10, 10), 8, 7, (0, 1)),
        ((1, 32, 40, 40), 8, 7, (0, 1)),  # and at 320
        ((1, 128, 8, 8), 16, 9, (0.2, 0.2)),  # mcsnet
        ((1, 128, 17, 9), 16, 9, (0.2, 0.2)),
        ((1, 16, 9, 19), 2, 9, (0.2, 0.2)),  # and narrower
        ((1, 72, 3, 11), 9, 5, (0.1, 0.3)),
        ((3, 8, 1, 1), 1, 1, (0.1, 0.3)),
    ],
)
def test_the_kernel_matches_the_block(gpu, shape, hidden, length, slopes):
    block = create_random_block(shape[1], hidden, length, slopes)
    x = torch.randn(shape).half()
    expected = block(x.float()).numpy()
    assert np.ptp(expected / x.numpy()) > 0.01, "the gate must vary for this to test anything"
    np.testing.assert_allclose(run_kernel(gpu, block, x), expected, atol=2e-3, rtol=2e-3)


def test_sums_beyond_fp16_do_not_overflow(gpu):
    block = create_random_block(32, 8, 7)
    x = (torch.randn(1, 32, 8, 8).sign() * 60000).half()
    assert block.rows_first[0](x.float()).max() > 65504
    np.testing.assert_allclose(run_kernel(gpu, block, x), block(x.float()), atol=1)


@pytest.mark.parametrize("form", [(12, 8, 7), (32, 24, 7), (32, 8, 11)])
def test_a_block_that_the_kernel_does_not_cover_stays_as_it_is(gpu, form):
    model = torch.nn.Sequential(create_random_block(*form))
    assert fuse_directional(model, gpu) == 0
    assert isinstance(model[0], DirectionalAttention)


def test_the_swapped_module_takes_either_layout(gpu, cupy):
    device = "cpu" if cupy.__version__ == "emulated" else "cuda"
    model = torch.nn.Sequential(create_random_block(32, 8, 7))
    x = torch.randn(2, 32, 5, 9).half()
    expected = model(x.float())  # On a GPU this would be TF32, and no better than the kernel.
    assert fuse_directional(model.to(device), gpu) == 1
    for layout in (torch.contiguous_format, torch.channels_last):
        actual = model.half()(x.to(device).contiguous(memory_format=layout))
        torch.testing.assert_close(actual.float().cpu(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("name", "config"), [("mcsnet-lite", {}), ("mcsnet", {"width": 0.125})])
def test_every_block_of_both_models_is_covered(gpu, name, config):
    model = create_model(name, config).eval()
    assert fuse_directional(model, gpu) >= 2
    assert not any(isinstance(module, DirectionalAttention) for module in model.modules())


def test_the_plugin_gets_the_same_weights_from_the_graph():
    file = open_model("mcsnet-lite")
    fused = insert_plugin_nodes(engine_graph(file.graph, 160, "fp16"))
    constants = get_constants(fused)
    nodes = [node for node in fused.graph.node if node.op_type == PLUGIN_NAME]
    blocks = load_model(file.path)[0].eval().directional
    for node, block in zip(nodes, reversed(blocks), strict=True):
        for name, expected in zip(node.input[1:], vars(pack_block(block)).values(), strict=True):
            np.testing.assert_allclose(constants[name], expected, rtol=2e-3, atol=1e-6)
