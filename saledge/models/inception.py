"""The stem and A blocks of Inception-ResNet-v2 (Szegedy et al., 2017), for HANet's depth.

Every convolution is padded, so that the features line up with the colour branch's.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.models.blocks import ConvNormAct, Pair, scale_channels

RESIDUAL_SCALE = 0.17
"""Within the 0.1 to 0.3 that Szegedy et al. found to keep training stable."""


class Branches(nn.ModuleList):
    """Runs each module on the input, and concatenates the results."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def stack_convolutions(
    channels_in: int, width: float, *layers: tuple[int, int | Pair]
) -> nn.Sequential:
    """Sequential convolutions, each given as (channels at full width, kernel)."""
    stack = nn.Sequential()
    for channels, kernel in layers:
        stack.append(ConvNormAct(channels_in, scale_channels(channels, width), kernel))
        channels_in = scale_channels(channels, width)
    return stack


class InceptionResNetA(nn.Module):
    def __init__(self, channels: int, width: float) -> None:
        super().__init__()
        self.branches = Branches(
            [
                stack_convolutions(channels, width, (32, 1)),
                stack_convolutions(channels, width, (32, 1), (32, 3)),
                stack_convolutions(channels, width, (32, 1), (48, 3), (64, 3)),
            ]
        )
        self.expand = nn.Conv2d(
            2 * scale_channels(32, width) + scale_channels(64, width), channels, 1
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + RESIDUAL_SCALE * self.expand(self.branches(x)))


class InceptionResNet(nn.Module):
    """The stem keeps only the last of its three stride-2 layers, so features are at stride 2."""

    def __init__(self, channels_in: int, width: float, blocks: int) -> None:
        super().__init__()
        narrow, branch = scale_channels(64, width), scale_channels(96, width)
        self.channels = 4 * branch
        self.stem = nn.Sequential(
            stack_convolutions(channels_in, width, (32, 3), (32, 3), (64, 3)),
            Branches([nn.Identity(), stack_convolutions(narrow, width, (96, 3))]),
            Branches(
                [
                    stack_convolutions(narrow + branch, width, (64, 1), (96, 3)),
                    stack_convolutions(
                        narrow + branch, width, (64, 1), (64, (1, 7)), (64, (7, 1)), (96, 3)
                    ),
                ]
            ),
            Branches([ConvNormAct(2 * branch, 2 * branch, stride=2), nn.MaxPool2d(3, 2, 1)]),
        )
        self.blocks = nn.Sequential(
            *(InceptionResNetA(self.channels, width) for _ in range(blocks))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.stem(x))
