"""Res2Net-50 (Gao et al., 2019), 26 wide by 4 scales, without its early downsampling."""

import re

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.core.errors import InputError
from saledge.models.blocks import ConvNormAct, create_activation, scale_channels

BLOCKS = (3, 4, 6, 3)
SCALES = 4
TIMM_NAMES = (
    (r"^conv1", "stem.conv"),
    (r"^bn1", "stem.norm"),
    (r"^layer(\d)", lambda match: f"layers.{int(match[1]) - 1}"),
    (r"conv1", "reduce.conv"),
    (r"bn1", "reduce.norm"),
    (r"convs\.(\d)", r"scales.\1.conv"),
    (r"bns\.(\d)", r"scales.\1.norm"),
    (r"conv3", "expand.conv"),
    (r"bn3", "expand.norm"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
)


class Res2Block(nn.Module):
    """A bottleneck whose 3x3 is split into groups, each of which also sees the one before."""

    def __init__(self, channels_in: int, group: int, channels: int, stride: int) -> None:
        super().__init__()
        self.group = group
        self.is_first_in_layer = stride > 1 or channels_in != channels
        self.reduce = ConvNormAct(channels_in, SCALES * group, 1)
        self.scales = nn.ModuleList(
            ConvNormAct(group, group, stride=stride) for _ in range(SCALES - 1)
        )
        self.pool = nn.AvgPool2d(3, stride, 1) if self.is_first_in_layer else nn.Identity()
        self.expand = ConvNormAct(SCALES * group, channels, 1, act=create_activation(1))
        self.shortcut = (
            ConvNormAct(channels_in, channels, 1, stride=stride, act=create_activation(1))
            if self.is_first_in_layer
            else nn.Identity()
        )
        # A small residual at the start lets sixteen blocks train without pretraining.
        nn.init.constant_(self.expand.norm.weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        *groups, last = self.reduce(x).split(self.group, 1)
        outputs: list[Tensor] = []
        for scale, group in zip(self.scales, groups, strict=True):
            is_chained = bool(outputs) and not self.is_first_in_layer
            outputs.append(scale(group + outputs[-1] if is_chained else group))
        return F.relu(self.expand(torch.cat([*outputs, self.pool(last)], 1)) + self.shortcut(x))


class Res2Net(nn.Module):
    """The first `layers` of the four layers, after a stem of stride 1 with no max-pool."""

    def __init__(self, width: float, layers: int = len(BLOCKS)) -> None:
        super().__init__()
        channels_in = scale_channels(64, width)
        self.channels = [scale_channels(256 * 2**index, width) for index in range(layers)]
        self.stem = ConvNormAct(3, channels_in, 7)
        self.layers = nn.ModuleList()
        for index, channels in enumerate(self.channels):
            group = scale_channels(26 * 2**index, width)
            layer = nn.Sequential(Res2Block(channels_in, group, channels, 2 if index else 1))
            for _ in range(BLOCKS[index] - 1):
                layer.append(Res2Block(channels, group, channels, 1))
            self.layers.append(layer)
            channels_in = channels

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """Normalised (N, 3, H, W) -> features at strides 1, 2, 4 and 8."""
        x, features = self.stem(rgb), []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return features

    def load_pretrained(self, name: str) -> None:
        """Copy the weights of timm's `res2net50_26w_4s`."""
        import timm

        pretrained = timm.create_model(name, pretrained=True).state_dict()
        weights = {_convert_timm_name(key): value for key, value in pretrained.items()}
        try:
            self.load_state_dict({key: weights[key] for key in self.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"{name} does not fit hanet's backbone: use res2net50_26w_4s, at width 1"
            ) from error


def _convert_timm_name(key: str) -> str:
    for pattern, replacement in TIMM_NAMES:
        key = re.sub(pattern, replacement, key)
    return key
