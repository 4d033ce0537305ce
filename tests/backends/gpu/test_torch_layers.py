"""The rewritten blocks, and their kernels, against the blocks that they replace."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from saledge.models import blocks  # noqa: E402
from saledge.models.mcsnet_lite import Refinement  # noqa: E402
from saledge.models.mobilenet import InvertedResidual, Layer  # noqa: E402
from tests.backends.gpu.random_layers import (  # noqa: E402
    fold_and_compare,
)


@pytest.fixture(autouse=True)
def _seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("uses_kernels", [True, False])
@pytest.mark.parametrize(
    ("block_type", "arguments", "shapes"),
    [
        (InvertedResidual, (16, Layer(5, 48, 16, 8), 1, nn.Hardswish()), [(2, 16, 5, 4)]),
        (InvertedResidual, (16, Layer(3, 16, 24), 2, nn.ReLU()), [(2, 16, 5, 4)]),
        (Refinement, (16, 24, 8), [(2, 16, 3, 2), (2, 24, 6, 4)]),
        (Refinement, (16, 24, 8), [(1, 16, 1, 2), (1, 24, 2, 4), (1, 8, 2, 4)]),
        (blocks.SelfAttention, (32, 4), [(2, 32, 3, 4)]),
    ],
)
def test_blocks_match(gpu, torch_device, uses_kernels, block_type, arguments, shapes):
    fold_and_compare(block_type(*arguments), shapes, gpu if uses_kernels else None, torch_device)
