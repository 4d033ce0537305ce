"""Feature planes from prepared (N, 2, H, W) depth and an (N, 1, H, W) saliency map in 0..1.

Inverting the depth changes none of these planes, so its polarity cannot matter.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from saledge.media.depth import CLIP_LIMIT
from saledge.models.blocks import upsample

SPATIAL_AXES = (2, 3)
LAYER_COUNT = 13
CELL_SIZE = 8
"""The side of the pooling window for local statistics."""


def subsample_pixels(x: Tensor, step: int) -> Tensor:
    """One pixel from each block: far cheaper than their mean, and never a blend with a hole."""
    return x[:, :, step // 2 :: step, step // 2 :: step]


def compute_object_depth(depth: Tensor, saliency: Tensor) -> Tensor:
    """The object's mean depth."""
    valid_area = (saliency * depth[:, 1:]).mean(SPATIAL_AXES, keepdim=True)
    return (saliency * depth[:, :1]).mean(SPATIAL_AXES, keepdim=True) / (valid_area + 1e-3)


def compute_boundary_step(depth: Tensor, saliency: Tensor) -> Tensor:
    """How far depth rises across the object's outline, inwards.

    An object is nearer than its immediate surroundings, even where the ground is nearer still.
    """
    boundary = saliency - upsample(F.avg_pool2d(saliency, CELL_SIZE), CELL_SIZE)
    length = boundary.abs().mean(SPATIAL_AXES, keepdim=True)
    return (boundary * depth[:, :1]).mean(SPATIAL_AXES, keepdim=True) / (length + 1e-3)


def compute_relative_planes(
    depth: Tensor, saliency: Tensor, object_depth: Tensor, polarity: Tensor
) -> list[Tensor]:
    """Depth times tanh(`polarity`), the distance from `object_depth`, validity, and the map."""
    values, valid = depth[:, :1], depth[:, 1:]
    return [values * torch.tanh(polarity), (values - object_depth * valid).abs(), valid, saliency]


def compute_layer_scores(depth: Tensor, saliency: Tensor) -> list[Tensor]:
    """How salient the pixels at each pixel's own depth are, in -1..1: globally, and locally.

    Depth is binned into overlapping layers, as in a bilateral grid. Holes lie in none, and get 0.
    """
    half = LAYER_COUNT // 2
    centres = torch.arange(-half, half + 1, dtype=depth.dtype, device=depth.device)[:, None, None]
    layers = F.relu(depth[:, 1:] - (depth[:, :1] * (half / CLIP_LIMIT) - centres).abs())
    subsampled = subsample_pixels(layers, 2)
    scores, occupancy = (
        F.avg_pool2d(x, CELL_SIZE // 2)
        for x in (subsampled * (2 * subsample_pixels(saliency, 2) - 1), subsampled)
    )
    global_score = scores.mean(SPATIAL_AXES, keepdim=True) / (
        occupancy.mean(SPATIAL_AXES, keepdim=True) + 1e-3
    )
    local_score = F.avg_pool2d(scores, 3, 1, 1) / (F.avg_pool2d(occupancy, 3, 1, 1) + 1e-2)
    return [
        (layers * x).sum(1, keepdim=True) for x in (global_score, upsample(local_score, CELL_SIZE))
    ]
