"""How a model file stores the weight matrices of linear layers: as int8, with a scale per row."""

import torch
from torch import Tensor

SCALE_SUFFIX = ".scale"
"""The scales of the int8 tensor `NAME` are the float32 tensor `NAME.scale`."""


def quantize_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """float32 (out, in) -> int8 (out, in) in -127..127, and float32 scales (out,)."""
    scales = matrix.abs().amax(1).clamp(min=1e-12) / 127
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def dequantize_matrix(values: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `quantize_matrix`, up to its rounding."""
    return values * scales[:, None]
