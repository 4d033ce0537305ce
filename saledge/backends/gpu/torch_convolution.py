"""A convolution with its bias and activation: on one of our kernels, or on cuDNN or cuBLAS."""

import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernels import count_blocks, to_struct_argument
from saledge.backends.gpu.torch_kernels import get_current_stream
from saledge.models.blocks import upsample

OCTET = 8
DEPTHWISE_THREADS = 128


def build_convolution(conv: nn.Conv2d, activation: nn.Module, gpu: Gpu | None) -> nn.Module:
    """The fastest form of a layer. With a `gpu`, it must then run in FP16."""
    if gpu is not None and DepthwiseConvolution.supports(conv, activation):
        return DepthwiseConvolution(conv, activation, gpu)
    return LibraryConvolution(conv, activation)


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


class LibraryConvolution(nn.Module):
    """activation(conv(x) + addend + upsample(coarse)), where the last two terms are optional."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.conv, self.activation = conv, activation

    def forward(
        self, x: Tensor, addend: Tensor | None = None, coarse: Tensor | None = None
    ) -> Tensor:
        if not _is_pointwise(self.conv) or self.conv.bias is None:
            x = self.conv(x)
        elif isinstance(self.activation, nn.ReLU) and addend is None and coarse is None:
            return self._multiply(x, torch._addmm_activation)
        else:
            x = self._multiply(x, torch.addmm)
        if addend is not None:
            x = x + addend
        if coarse is not None:
            x = x + upsample(coarse)
        return self.activation(x)

    def _multiply(self, x: Tensor, addmm: Any) -> Tensor:
        """A 1x1 convolution as a matrix product, in which cuBLAS applies the bias too."""
        batch, channels, height, width = x.shape
        rows = x.permute(0, 2, 3, 1).reshape(-1, channels)
        rows = addmm(self.conv.bias, rows, self.conv.weight.flatten(1).T)
        return rows.view(batch, height, width, -1).permute(0, 3, 1, 2)


class DepthwiseConvolution(nn.Module):
    """A depthwise convolution with its bias and activation, on kernels/depthwise.cu."""

    def __init__(self, conv: nn.Conv2d, act: nn.Module, gpu: Gpu) -> None:
        super().__init__()
        assert conv.bias is not None
        rows = torch.cat([conv.weight.flatten(1).T, conv.bias[None]])
        self._weights = gpu.upload(rows.detach().half().cpu().numpy())
        self._kernel = gpu.compile_kernel("depthwise", f"depthwise_{conv.kernel_size[0]}")
        self._stride = conv.stride[0]
        slope = 0 if isinstance(act, nn.ReLU) else getattr(act, "negative_slope", 1)
        self._activation = isinstance(act, nn.Hardswish), slope

    @staticmethod
    def supports(conv: nn.Conv2d, act: nn.Module) -> bool:
        return (
            conv.groups == conv.in_channels == conv.out_channels
            and conv.groups % OCTET == 0
            and (conv.kernel_size, conv.padding) in (((3, 3), (1, 1)), ((5, 5), (2, 2)))
            and conv.dilation == (1, 1)
            and conv.stride[0] == conv.stride[1]
            and conv.bias is not None
            and isinstance(act, nn.Identity | nn.ReLU | nn.LeakyReLU | nn.Hardswish)
        )

    def forward(self, x: Tensor) -> Tensor:
        """float16 (N, C, H, W) -> the same at this stride, channels-last."""
        source = x.permute(0, 2, 3, 1).contiguous()
        if source.data_ptr() % 16:
            source = source.clone()
        batch, height, width, channels = source.shape
        sides = count_blocks(height, self._stride), count_blocks(width, self._stride)
        result = source.new_empty((batch, *sides, channels))
        fields = batch, height, width, channels // OCTET, self._stride, *sides, *self._activation
        self._kernel(
            (count_blocks(result.numel() // OCTET, DEPTHWISE_THREADS),),
            (DEPTHWISE_THREADS,),
            (
                np.uintp(source.data_ptr()),
                self._weights,
                np.uintp(result.data_ptr()),
                to_struct_argument(struct.pack("=8if", *fields)),
            ),
            get_current_stream(x),
        )
        return result.permute(0, 3, 1, 2)
