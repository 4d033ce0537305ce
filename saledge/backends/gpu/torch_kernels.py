"""Launching our kernels from inside a PyTorch module."""

import torch
from torch import Tensor


def get_current_stream(tensor: Tensor) -> int:
    """The handle of the stream on which PyTorch now works on this tensor's device."""
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0
