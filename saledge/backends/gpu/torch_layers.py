"""Rewriting a model so that a frame takes fewer kernels, since their count determines its latency.

Each class here computes what the block that it is made from computes in eval mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.torch_convolution import build_convolution
from saledge.models.blocks import ChannelAttention, ConvNormAct, SelfAttention
from saledge.models.mcsnet_lite import Refinement
from saledge.models.mobilenet import InvertedResidual


def fold_layers(module: Any, gpu: Gpu | None = None) -> nn.Module:
    """The equivalent of a float32 module in eval mode, which is changed and must not be used again.

    With a `gpu`, layers run on our kernels where they can, and the result must run in FP16.
    """
    match module:
        case nn.Conv2d():
            return build_convolution(module, nn.Identity(), gpu)
        case ConvNormAct():
            return build_convolution(_fold_norm(module), module.act, gpu)
        case InvertedResidual():
            return FusedInvertedResidual(module, gpu)
        case Refinement():
            return FusedRefinement(module, gpu)
        case SelfAttention():
            return FusedSelfAttention(module, gpu)
        case ChannelAttention():
            module.add_module("reduce", build_convolution(module.reduce, module.act, gpu))
            module.add_module("expand", fold_layers(module.expand, gpu))
            module.act = nn.Identity()
            return module
    for name, child in module.named_children():
        setattr(module, name, fold_layers(child, gpu))
    return module


def _fold_norm(layer: ConvNormAct) -> nn.Conv2d:
    return fuse_conv_bn_eval(layer.conv, layer.norm)


class FusedInvertedResidual(nn.Module):
    def __init__(self, block: InvertedResidual, gpu: Gpu | None) -> None:
        super().__init__()
        self.expand, self.depthwise, self.attention, self.project = (
            fold_layers(layer, gpu)
            for layer in (block.expand, block.depthwise, block.attention, block.project)
        )
        self.has_skip = block.has_skip

    def forward(self, x: Tensor) -> Tensor:
        expanded = self.attention(self.depthwise(self.expand(x)))
        return self.project(expanded, x if self.has_skip else None)


class FusedRefinement(nn.Module):
    def __init__(self, block: Refinement, gpu: Gpu | None) -> None:
        super().__init__()
        self.coarse, self.skip, self.first = (
            fold_layers(layer, gpu) for layer in (block.coarse, block.skip, block.first)
        )
        self.second = build_convolution(_fold_norm(block.second), nn.ReLU(inplace=True), gpu)

    def forward(self, coarse: Tensor, skip: Tensor, edges: Tensor | None = None) -> Tensor:
        merged = self.skip(skip, edges, self.coarse(coarse))
        return self.second(self.first(merged), merged)


class FusedSelfAttention(nn.Module):
    def __init__(self, block: SelfAttention, gpu: Gpu | None) -> None:
        super().__init__()
        position = _fold_norm(block.position)
        with torch.no_grad():
            position.weight[:, :, 1, 1] += 1  # The residual connection.
        self.position = build_convolution(position, nn.Identity(), gpu)
        self.qkv, self.project, self.widen, self.narrow = (
            fold_layers(layer, gpu)
            for layer in (block.qkv, block.project, block.widen, block.narrow)
        )
        self.heads = block.heads

    def forward(self, x: Tensor) -> Tensor:
        x = self.position(x)
        tokens = self.qkv(x).permute(0, 2, 3, 1).flatten(1, 2)
        query, key, value = tokens.unflatten(2, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        x = self.project(attended.reshape(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), x)
        return self.narrow(self.widen(x), x)
