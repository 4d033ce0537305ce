"""HANet as published: "Hybrid-Attention Network for RGB-D Salient Object Detection"."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from saledge.core.errors import InputError
from saledge.core.settings import require_fields
from saledge.models.base import SaliencyModel
from saledge.models.blocks import ConvNormAct, scale_channels, upsample
from saledge.models.inception import InceptionResNet
from saledge.models.res2net import Res2Net

REDUCTION = 8
DEPTH_CHANNELS = 2


@dataclass(frozen=True)
class HANetConfig:
    width: float = 1.0
    """Scales every channel count. 1 is the paper's size."""
    rgb_attention: bool = True
    """False drops Layer2 to Layer4 and the RGB attention map: the paper's ablation."""
    depth_blocks: int = 5
    # The paper does not specify the remaining fields.
    combine: Literal["logit_sum", "product", "mean"] = "logit_sum"
    """How the RGB and depth attention maps make the hybrid one."""
    depth_head_channels: int = 64
    predictor_channels: int = 32
    predictor_layers: int = 2

    def __post_init__(self) -> None:
        counts = ("depth_blocks", "depth_head_channels", "predictor_channels", "predictor_layers")
        require_fields(self, ("width", *counts), lambda x: x > 0, "above 0", "hanet")


class AttentionDecoder(nn.Module):
    """Equation 1: convolve, upsample and concatenate the next finer level, down to one map."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        coarser = [*channels[1:], 0]
        self.steps = nn.ModuleList(
            ConvNormAct(count + coarser_count, count)
            for count, coarser_count in zip(channels, coarser, strict=True)
        )
        self.head = nn.Conv2d(channels[0], 1, 3, padding=1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Features at strides 2, 4 and 8 -> (N, 1, H, W) logits."""
        x = upsample(self.steps[-1](levels[-1]))
        for index in reversed(range(len(levels) - 1)):
            x = upsample(self.steps[index](torch.cat([x, levels[index]], 1)))
        return self.head(x)


class HANet(SaliencyModel):
    """Depth and deep RGB features each produce an attention map; their hybrid filters Layer1."""

    architecture = "hanet"
    config_type = HANetConfig
    needs_depth = True

    def __init__(self, config: HANetConfig) -> None:
        super().__init__(config)
        self.backbone = Res2Net(config.width, 4 if config.rgb_attention else 1)
        reduced = [scale_channels(channels, 1 / REDUCTION) for channels in self.backbone.channels]
        self.reduce = nn.ModuleList(
            ConvNormAct(wide, narrow, 1)
            for wide, narrow in zip(self.backbone.channels, reduced, strict=True)
        )
        self.decoder = AttentionDecoder(reduced[1:]) if config.rgb_attention else None
        self.depth_branch = InceptionResNet(DEPTH_CHANNELS, config.width, config.depth_blocks)
        hidden = scale_channels(config.depth_head_channels, config.width)
        self.depth_head = _create_head(self.depth_branch.channels, hidden, layers=1)
        hidden = scale_channels(config.predictor_channels, config.width)
        self.predictor = _create_head(reduced[0], hidden, config.predictor_layers)

    def load_pretrained(self, name: str) -> None:
        self.backbone.load_pretrained(name)

    def attention(self, levels: Sequence[Tensor], depth: Tensor) -> Tensor:
        """The hybrid map, (N, 1, H, W) in 0..1, from Layer2 to Layer4 and prepared depth."""
        from_depth = upsample(self.depth_head(self.depth_branch(depth)))
        if self.decoder is None:
            return from_depth.sigmoid()
        from_rgb = self.decoder(levels)
        if self.config.combine == "product":
            return from_rgb.sigmoid() * from_depth.sigmoid()
        if self.config.combine == "mean":
            return (from_rgb.sigmoid() + from_depth.sigmoid()) * 0.5
        return (from_rgb + from_depth).sigmoid()

    def logits(self, cues: Tensor, depth: Tensor | None = None) -> list[Tensor]:
        if depth is None:
            raise InputError("hanet needs a depth map for each image, got depth=None")
        layers = self.backbone(cues[:, :3])
        low, *high = (reduce(x) for reduce, x in zip(self.reduce, layers, strict=True))
        return [self.predictor(low * self.attention(high, depth))]


def _create_head(channels_in: int, hidden: int, layers: int) -> nn.Sequential:
    """3x3 convolutions that end in one channel of logits."""
    return nn.Sequential(
        *(ConvNormAct(hidden if index else channels_in, hidden) for index in range(layers)),
        nn.Conv2d(hidden, 1, 3, padding=1),
    )
