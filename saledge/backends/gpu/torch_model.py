"""A model in the form that the `cuda` back end runs."""

import torch
from torch import Tensor

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.directional import fuse_directional
from saledge.backends.gpu.torch_layers import fold_layers
from saledge.models.base import SaliencyModel


class FusedModel:
    """Takes over a float32 `model` in eval mode, which must not be used again.

    Our kernels run where `dtype` is float16 and there is a `gpu`. Otherwise only PyTorch's do.
    """

    def __init__(self, model: SaliencyModel, gpu: Gpu | None, dtype: torch.dtype) -> None:
        self.dtype, self.needs_depth = dtype, model.needs_depth
        gpu = gpu if dtype == torch.float16 else None
        if gpu:
            fuse_directional(model, gpu)
        fold_layers(model, gpu)
        model.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.module = model.requires_grad_(False)

    def __call__(self, cues: Tensor, depth: Tensor | None, saliency: Tensor) -> None:
        """`SaliencyModel.from_cues`, written to the contiguous (N, 1, H, W) `saliency`."""
        depth = None if depth is None else _to_channels_last(depth)
        torch.sigmoid(self.module.logits(_to_channels_last(cues), depth)[0], out=saliency)


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
