"""Layers with random weights, and comparing a folded layer with its plain definition."""

import copy

import torch
from torch import nn

from saledge.backends.gpu.torch_layers import fold_layers


def randomise_norms(module):
    """The module in eval mode, with normalisation and layer scales that are not the identity."""
    torch.manual_seed(0)
    module.eval().requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.2), layer.running_var.uniform_(0.7, 1.5)
            layer.bias.normal_(0, 0.2)
        elif isinstance(layer, nn.LayerNorm):
            layer.weight.uniform_(0.5, 1.5), layer.bias.normal_(0, 0.2)
    for name, parameter in module.named_parameters():
        if name.endswith(("gamma", "cls_token", "pos_embed")):
            parameter.normal_(0, 0.5)
    return module


def assert_close_in_fp16(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected, atol=2e-2, rtol=5e-3)


def fold_and_compare(layer, shapes, gpu, device):
    """The layer's FP16 replacement, once it has given the same output for inputs of `shapes`."""
    randomise_norms(layer)
    inputs = [3 * torch.randn(shape).half() for shape in shapes]
    folded = fold_layers(copy.deepcopy(layer).to(device), gpu).half().requires_grad_(False)
    actual = folded(*(x.to(device) for x in inputs))
    assert_close_in_fp16(actual, layer(*(x.float() for x in inputs)))
    return folded
