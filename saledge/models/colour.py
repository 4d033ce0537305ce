"""The colour maths at the top of every model: the plain definition of the colour kernel."""

import torch
from torch import Tensor, nn

from saledge.core.cues import CUE_MEAN, CUE_STD, LUMA_WEIGHTS


class ColourCues(nn.Module):
    """MCSNet's colour space converter, followed by normalisation."""

    scale: Tensor
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        mean, std = (torch.tensor(v).view(1, 6, 1, 1) for v in (CUE_MEAN, CUE_STD))
        full_scale = torch.tensor([255.0, 255, 255, 1, 255, 255]).view(1, 6, 1, 1)
        self.register_buffer("scale", 1 / (std * full_scale), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        """uint8 (N, H, W, 3) RGB -> float32 (N, 6, H, W) normalised R, G, B, S, V, L."""
        batch, height, width, _ = image.shape
        # A plain permute would let ONNX Runtime do the maths channels-last, four times slower.
        planes = image.flatten(1, 2).transpose(1, 2).contiguous().view(batch, 3, height, width)
        red, green, blue = planes.float().split(1, dim=1)
        value = torch.maximum(torch.maximum(red, green), blue)
        minimum = torch.minimum(torch.minimum(red, green), blue)
        # Pixels are integers, so the floor of 1 only turns black's 0 / 0 into 0.
        saturation = (value - minimum) / value.clamp(min=1)
        luma = LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue
        return torch.cat([red, green, blue, saturation, value, luma], 1) * self.scale + self.shift
