"""MCSNet as published: "Multi-Color Space Network for Salient Object Detection"."""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import torch
from torch import Tensor, nn

from saledge.core.errors import InputError
from saledge.core.settings import require_fields
from saledge.models.base import SaliencyModel
from saledge.models.blocks import (
    AtrousPyramid,
    ChannelAttention,
    ConvNormAct,
    DirectionalAttention,
    create_activation,
    scale_channels,
    upsample,
)

TABLE_1 = ((64, 2), (128, 2), (256, 3), (256, 3), (512, 3))
"""Each level's channels and convolutions. The fourth is half as wide as VGG-16's."""
LEVELS = len(TABLE_1)
PAIRS = tuple(combinations(range(LEVELS), 2))
"""The (low, high) levels of the ten PAMs."""


@dataclass(frozen=True)
class MCSNetConfig:
    width: float = 1.0
    """Scales every channel count. 1 is the paper's size."""
    svl: bool = True
    """False feeds RGB to both streams: the ablation, at equal cost."""
    rates: tuple[int, ...] = (3, 5, 7)
    slope: float = 0.05
    # The paper does not specify the remaining fields.
    pyramid_channels: int = 32
    """N, the channels of each ASPP branch."""
    channel_squeeze: int = 4
    """S_C."""
    directional_squeeze: int = 8
    """S_DS."""
    strip_length: int = 9
    """k."""
    join: Literal["before_pyramid", "after_pyramid"] = "before_pyramid"
    """The streams are concatenated into one ASPP, or each has its own and the two are summed."""
    fusion_order: Literal["coarse_to_fine", "fine_to_coarse"] = "coarse_to_fine"

    def __post_init__(self) -> None:
        keys = ("width", "pyramid_channels", "channel_squeeze", "directional_squeeze")
        require_fields(self, keys, lambda x: x > 0, "above 0", "mcsnet")
        require_fields(self, ["rates"], lambda x: min(x, default=1) > 0, "above 0", "mcsnet")
        require_fields(
            self, ["strip_length"], lambda x: x > 0 and x % 2, "odd and above 0", "mcsnet"
        )

    @property
    def branch_channels(self) -> int:
        return scale_channels(self.pyramid_channels, self.width)

    @property
    def channels(self) -> int:
        """C, the channels of every level after its ASPP."""
        return self.branch_channels * (len(self.rates) + 1)


class Stream(nn.Module):
    """The modified VGG-16 of Table 1."""

    def __init__(self, width: float, slope: float) -> None:
        super().__init__()
        self.channels = [scale_channels(channels, width) for channels, _ in TABLE_1]
        self.levels = nn.ModuleList()
        for index, (_, depth) in enumerate(TABLE_1):
            channels_in, channels = (3, *self.channels)[index : index + 2]
            level = nn.Sequential(nn.MaxPool2d(2)) if index else nn.Sequential()
            for inputs in [channels_in] + [channels] * (depth - 1):
                level.append(ConvNormAct(inputs, channels, act=create_activation(slope)))
            self.levels.append(level)

    def forward(self, x: Tensor) -> list[Tensor]:
        """(N, 3, H, W) -> features at strides 1, 2, 4, 8 and 16."""
        features = []
        for level in self.levels:
            x = level(x)
            features.append(x)
        return features


class JoinedPyramid(nn.Module):
    """The ASPP of one level, where the two streams meet."""

    def __init__(self, channels_in: int, config: MCSNetConfig) -> None:
        super().__init__()
        inputs = [2 * channels_in] if config.join == "before_pyramid" else [channels_in] * 2
        self.pyramids = nn.ModuleList(
            AtrousPyramid(channels, config.branch_channels, config.rates, config.slope)
            for channels in inputs
        )

    def forward(self, rgb: Tensor, svl: Tensor) -> Tensor:
        if len(self.pyramids) == 1:
            return self.pyramids[0](torch.cat([rgb, svl], 1))
        return self.pyramids[0](rgb) + self.pyramids[1](svl)


class SerialAttention(nn.Module):
    """SAM: channel attention, then directional spatial attention."""

    def __init__(self, config: MCSNetConfig) -> None:
        super().__init__()
        channels, slope = config.channels, config.slope
        hidden = max(1, channels // config.directional_squeeze)
        self.channel = _create_channel_attention(channels, config)
        self.directional = DirectionalAttention(channels, hidden, config.strip_length, slope, slope)

    def forward(self, x: Tensor) -> Tensor:
        return self.directional(self.channel(x))


class ParallelAttention(nn.Module):
    """PAM: two levels, concatenated and scaled by the sum of a channel and a spatial gate."""

    def __init__(self, factor: int, config: MCSNetConfig) -> None:
        super().__init__()
        self.factor = factor
        self.channel = _create_channel_attention(2 * config.channels, config)
        self.spatial = nn.Conv2d(2 * config.channels, 1, 1)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        x = torch.cat([low, upsample(high, self.factor)], 1)
        gate = self.channel.compute_weights(x) + self.spatial(x).sigmoid()
        if self.training:  # The sum is channels-first, and slow to multiply by the features.
            gate = gate.contiguous(memory_format=torch.channels_last)
        return x * gate


class ResidualRefinement(nn.Module):
    """RRM: a pre-activation residual block whose residual passes a spatial gate."""

    def __init__(self, channels: int, slope: float) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.act = create_activation(slope)
        self.first = ConvNormAct(channels, channels, act=create_activation(slope))
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.spatial = nn.Conv2d(channels, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.second(self.first(self.act(self.norm(x))))
        return x + residual * self.spatial(residual).sigmoid()


class MCSNet(SaliencyModel):
    """Two streams, on RGB and on SVL; ASPP and SAM a level; a PAM a pair of levels; RRM fusion."""

    architecture = "mcsnet"
    config_type = MCSNetConfig

    def __init__(self, config: MCSNetConfig) -> None:
        super().__init__(config)
        channels, slope = config.channels, config.slope
        self.rgb_stream = Stream(config.width, slope)
        self.svl_stream = Stream(config.width, slope)
        self.pyramids = nn.ModuleList(JoinedPyramid(c, config) for c in self.rgb_stream.channels)
        self.serial = nn.ModuleList(SerialAttention(config) for _ in range(LEVELS))
        self.parallel = nn.ModuleList(
            ParallelAttention(2 ** (high - low), config) for low, high in PAIRS
        )
        self.gather = nn.ModuleList(
            ConvNormAct(
                2 * channels * (LEVELS - 1 - low), channels, 1, act=create_activation(slope)
            )
            for low in range(LEVELS - 1)
        )
        self.refine = nn.ModuleList(ResidualRefinement(channels, slope) for _ in self.gather)
        self.head = nn.Conv2d(channels, 1, 3, padding=1)

    def load_pretrained(self, name: str) -> None:
        raise InputError(f"mcsnet trains from scratch: {name} does not fit its backbone")

    def encode_levels(self, cues: Tensor) -> list[Tensor]:
        """The five SAM features."""
        rgb = self.rgb_stream(cues[:, :3])
        svl = self.svl_stream(cues[:, 3:] if self.config.svl else cues[:, :3])
        return [self.serial[i](self.pyramids[i](rgb[i], svl[i])) for i in range(LEVELS)]

    def pair(self, levels: list[Tensor]) -> list[Tensor]:
        """For each of the four finer levels, its PAMs' outputs, reduced to C channels."""
        groups: list[list[Tensor]] = [[] for _ in self.gather]
        for (low, high), attend in zip(PAIRS, self.parallel, strict=True):
            groups[low].append(attend(levels[low], levels[high]))
        return [gather(torch.cat(groups[i], 1)) for i, gather in enumerate(self.gather)]

    def fuse(self, levels: list[Tensor]) -> Tensor:
        """Add the levels one at a time, with an RRM after each."""
        if self.config.fusion_order == "coarse_to_fine":
            x = self.refine[-1](levels[-1])
            for index in reversed(range(len(levels) - 1)):
                x = self.refine[index](upsample(x) + levels[index])
        else:
            x = self.refine[0](levels[0])
            for index in range(1, len(levels)):
                x = self.refine[index](x + upsample(levels[index], 2**index))
        return x

    def logits(self, cues: Tensor, depth: Tensor | None = None) -> list[Tensor]:
        return [self.head(self.fuse(self.pair(self.encode_levels(cues))))]


def _create_channel_attention(channels: int, config: MCSNetConfig) -> ChannelAttention:
    return ChannelAttention(channels, max(1, channels // config.channel_squeeze), config.slope)
