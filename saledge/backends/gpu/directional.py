"""Swapping the fused kernel in for a PyTorch model's directional attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.directional_kernel import MIN_COMPUTE_CAPABILITY, DirectionalKernel
from saledge.backends.gpu.torch_kernels import get_current_stream
from saledge.compiler.directional import Branch, PackedAttention, Strip, pack_attention
from saledge.models.blocks import DirectionalAttention


class FusedDirectionalAttention(nn.Module):
    """FP16 (N, C, H, W) -> the same, channels-last. `Module.half` and `to` skip its weights."""

    def __init__(self, packed: PackedAttention, gpu: Gpu) -> None:
        super().__init__()
        self._kernel = DirectionalKernel(gpu, *packed.filters.shape[2:4])
        self._weights = gpu.upload(packed.filters), gpu.upload(packed.parameters)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float16:
            raise TypeError(f"the directional attention kernel takes float16, not {x.dtype}")
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty_like(x, memory_format=torch.channels_last)
        addresses = (x.data_ptr(), *(weight.address for weight in self._weights), y.data_ptr())
        self._kernel(addresses, x.shape, get_current_stream(x))
        return y


def fuse_directional(model: nn.Module, gpu: Gpu) -> int:
    """Replace each block that the kernel covers, in a model in eval mode, and count them."""
    if gpu.compute_capability < MIN_COMPUTE_CAPABILITY:
        return 0
    count = 0
    for name, block in list(model.named_modules()):
        if isinstance(block, DirectionalAttention) and (packed := pack_block(block)):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, FusedDirectionalAttention(packed, gpu))
            count += 1
    return count


def pack_block(block: DirectionalAttention) -> PackedAttention | None:
    def fold_branch(strips: nn.Sequential) -> Branch:
        return _fold_strip(strips[0], block.slope), _fold_strip(strips[1], block.last_slope)

    return pack_attention(fold_branch(block.rows_first), fold_branch(block.columns_first))


def _fold_strip(layer: Any, slope: float) -> Strip:
    conv = fuse_conv_bn_eval(layer.conv, layer.norm)
    weight, bias = (tensor.detach().float().cpu().numpy() for tensor in conv.parameters())
    return Strip(weight, bias, slope)
