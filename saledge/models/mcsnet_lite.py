"""MCSNet, reduced for edge devices."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from saledge.models import mobilenet
from saledge.models.base import SaliencyModel
from saledge.models.blocks import (
    AtrousPyramid,
    ChannelAttention,
    ConvNormAct,
    DirectionalAttention,
    SelfAttention,
    create_activation,
    upsample,
)


@dataclass(frozen=True)
class MCSNetLiteConfig:
    widths: tuple[int, int, int, int] = (16, 32, 64, 128)
    """Decoder channels at strides 4, 8, 16 and 32."""
    rates: tuple[int, ...] = (1, 2, 3)
    context_layers: int = 2
    strip_length: int = 7
    svl: bool = True
    """False leaves the cue stream with RGB alone, for the paper's ablation."""


class Refinement(nn.Module):
    """Merges coarse features with a finer skip, and adds a learnt residual."""

    def __init__(self, coarse: int, skip: int, channels: int) -> None:
        super().__init__()
        self.coarse = ConvNormAct(coarse, channels, 1, act=create_activation(1))
        self.skip = ConvNormAct(skip, channels, 1, act=create_activation(1))
        self.first = ConvNormAct(channels, channels)
        self.second = ConvNormAct(channels, channels, act=create_activation(1))

    def forward(self, coarse: Tensor, skip: Tensor, edges: Tensor | None = None) -> Tensor:
        merged = upsample(self.coarse(coarse)) + self.skip(skip)
        if edges is not None:
            merged = merged + edges
        return F.relu(merged + self.second(self.first(merged)))


class MCSNetLite(SaliencyModel):
    """A mobile backbone on RGB finds the object; a shallow stream on all cues locates its edge."""

    architecture = "mcsnet-lite"
    config_type: ClassVar[type] = MCSNetLiteConfig

    def __init__(self, config: MCSNetLiteConfig) -> None:
        super().__init__(config)
        widths, skips = config.widths, mobilenet.CHANNELS
        top = widths[3]
        self.backbone = mobilenet.MobileNetV3()
        self.cue_stream = ConvNormAct(6 if config.svl else 3, widths[0], 4, stride=4)
        self.pyramid = AtrousPyramid(skips[3], top // (len(config.rates) + 1), config.rates, 0)
        self.channel_attention = ChannelAttention(top, top // 4)
        self.context = nn.Sequential(*(SelfAttention(top, 4) for _ in range(config.context_layers)))
        self.refine = nn.ModuleList(
            Refinement(widths[level + 1], skips[level], widths[level]) for level in range(3)
        )
        self.directional = nn.ModuleList(
            DirectionalAttention(width, 8, config.strip_length, slope=0, last_slope=1)
            for width in widths[1:3]
        )
        self.sides = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in widths[1:])
        self.head = nn.Conv2d(widths[0], 4, 3, padding=1)

    def load_pretrained(self, name: str) -> None:
        self.backbone.load_pretrained(name)

    def decode(self, cues: Tensor, skips: list[Tensor]) -> list[Tensor]:
        """Decoder features at strides 4, 8, 16 and 32, from the backbone's."""
        levels = [self.context(self.channel_attention(self.pyramid(skips[3])))]
        for level in (2, 1):
            refined = self.refine[level](levels[0], skips[level])
            levels.insert(0, self.directional[level - 1](refined))
        edges = self.cue_stream(cues if self.config.svl else cues[:, :3])
        return [self.refine[0](levels[0], skips[0], edges), *levels]

    def predict_logits(self, levels: list[Tensor]) -> list[Tensor]:
        """Logits from decoder features."""
        full = upsample(F.pixel_shuffle(self.head(levels[0]), 2))
        if not self.training:
            return [full]
        return [full, *(side(x) for side, x in zip(self.sides, levels[1:], strict=True))]

    def logits(self, cues: Tensor, depth: Tensor | None = None) -> list[Tensor]:
        return self.predict_logits(self.decode(cues, self.backbone(cues[:, :3])))
