"""HANet, reduced for edge devices.

A depth branch takes prepared depth and the trunk's decoder features, attention logits (stride 8)
and final logits (stride 2). It returns a residual for the latter, and the hybrid map's logits.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.core.errors import InputError
from saledge.models.blocks import ConvNormAct, create_activation, upsample
from saledge.models.depth_planes import (
    SPATIAL_AXES,
    compute_boundary_step,
    compute_layer_scores,
    compute_object_depth,
    compute_relative_planes,
    subsample_pixels,
)
from saledge.models.mcsnet_lite import MCSNetLite, MCSNetLiteConfig, Refinement

MIN_DEPTH_COVERAGE = 0.05


@dataclass(frozen=True)
class HANetLiteConfig(MCSNetLiteConfig):
    branch: Literal["features", "layers"] = "layers"
    """A file of format version 1 that names no branch is migrated to "features"."""


def _compute_depth_weight(evidence: Tensor) -> Tensor:
    """Falls to 0 where the mean of `evidence`, near 1 for valid depth, is below about 0.05."""
    return torch.tanh(evidence.mean(SPATIAL_AXES, keepdim=True) / MIN_DEPTH_COVERAGE)


class LayerBranch(nn.Module):
    """Reads depth and the trunk's logits but no colour, so it cannot memorise a small data set."""

    def __init__(self, widths: tuple[int, int, int, int]) -> None:
        super().__init__()
        planes, (fine, coarse, _, _) = 7, widths
        self.down = nn.ModuleList(
            ConvNormAct(inputs, outputs, stride=2)
            for inputs, outputs in ((planes, fine), (fine, coarse), (coarse, coarse))
        )
        self.top, self.middle = ConvNormAct(coarse, coarse), ConvNormAct(coarse, coarse)
        self.refine = Refinement(coarse, fine, fine)
        self.attention = nn.Conv2d(fine, 1, 1)
        self.detail, self.mix = ConvNormAct(planes, fine, 1), ConvNormAct(fine, fine, 1)
        self.head = nn.Conv2d(fine, 2, 1)
        """An additive correction, and the logit of the fraction of the trunk's logits to remove."""
        with torch.no_grad():  # A new branch leaves the trunk's output almost unchanged.
            self.head.weight.mul_(0.1)
            self.head.get_parameter("bias").copy_(torch.tensor([0, -3]))

    def forward(
        self, depth: Tensor, levels: list[Tensor], attention: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        depth, pooled = subsample_pixels(depth, 4), F.avg_pool2d(logits, 2)
        soft = (pooled / 2).sigmoid()
        object_depth, step = compute_object_depth(depth, soft), compute_boundary_step(depth, soft)
        relative = compute_relative_planes(depth, soft, object_depth, 10 * step)
        planes = torch.cat(
            [*relative, torch.tanh(pooled / 12), *compute_layer_scores(depth, soft)], 1
        )
        fine = self.down[0](planes)
        middle = self.down[1](fine)
        coarse = self.down[2](middle)
        x = upsample(self.top(coarse) + coarse.mean(SPATIAL_AXES, keepdim=True)) + middle
        x = self.refine(self.middle(x), fine)
        hybrid = attention + self.attention(x)
        x = self.mix(self.detail(planes) + upsample(x * (1 + hybrid.sigmoid())))
        outputs, values = self.head(x), depth[:, :1]
        residual = upsample(outputs[:, :1]) - upsample(outputs[:, 1:].sigmoid()) * logits
        return _compute_depth_weight(
            values * values
        ) * residual, hybrid  # Holes and flat depth are both 0.


class FeatureBranch(nn.Module):
    """Reads the trunk's features too, which takes far more real RGB-D scenes to train."""

    def __init__(self, widths: tuple[int, int, int, int]) -> None:
        super().__init__()
        fine, middle, coarse, top = widths
        self.down = nn.ModuleList(
            ConvNormAct(inputs, outputs, kernel, stride=2)
            for inputs, outputs, kernel in (
                (4, fine, 4),
                (fine, middle, 3),
                (middle, coarse, 3),
                (coarse, coarse, 3),
            )
        )
        self.from_trunk = ConvNormAct(top, coarse, 1, act=create_activation(1))
        self.refine = nn.ModuleList(
            [Refinement(middle, fine, fine), Refinement(coarse, middle, middle)]
        )
        self.attention = nn.Conv2d(middle, 1, 1)
        self.correction, self.doubt = nn.Conv2d(fine, 4, 3, padding=1), nn.Conv2d(fine, 1, 1)
        with torch.no_grad():
            self.correction.weight.mul_(0.1)
            self.doubt.get_parameter("bias").fill_(-2)

    def forward(
        self, depth: Tensor, levels: list[Tensor], attention: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        depth, saliency = F.avg_pool2d(depth, 2), logits.sigmoid()
        object_depth = compute_object_depth(depth, saliency)
        x, skips = (
            torch.cat(compute_relative_planes(depth, saliency, object_depth, 4 * object_depth), 1),
            [],
        )
        for step in self.down:
            x = step(x)
            skips.append(x)
        x = upsample(x + self.from_trunk(levels[3])) + skips[2] + levels[2]
        x = self.refine[1](x, skips[1], levels[1])
        hybrid = attention + self.attention(x)
        x = self.refine[0](x, skips[0], levels[0] * upsample(hybrid.sigmoid()))
        doubt = F.interpolate(self.doubt(x).sigmoid(), scale_factor=2)
        residual = F.pixel_shuffle(self.correction(x), 2) - doubt * logits
        return _compute_depth_weight(depth[:, 1:]) * residual, hybrid


class HANetLite(MCSNetLite):
    """`mcsnet-lite` plus a depth branch. With no valid depth, the output is the trunk's."""

    architecture = "hanet-lite"
    config_type = HANetLiteConfig
    needs_depth = True

    def __init__(self, config: HANetLiteConfig) -> None:
        super().__init__(config)
        branch = LayerBranch if config.branch == "layers" else FeatureBranch
        self.depth_branch = branch(config.widths)
        self.sides[1:].requires_grad_(False)  # Unused, and DDP would wait for their gradients.

    def logits(self, cues: Tensor, depth: Tensor | None = None) -> list[Tensor]:
        if depth is None:
            raise InputError("hanet-lite needs a depth map for each image, got depth=None")
        levels = self.decode(cues, self.backbone(cues[:, :3]))
        rgb_logits = F.pixel_shuffle(self.head(levels[0]), 2)
        residual, hybrid = self.depth_branch(depth, levels, self.sides[0](levels[1]), rgb_logits)
        full = upsample(rgb_logits + residual)
        return [full, hybrid] if self.training else [full]
