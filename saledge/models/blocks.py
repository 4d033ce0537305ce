"""Building blocks that the models share. Features are float (N, C, H, W)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Pair = tuple[int, int]


def create_activation(slope: float) -> nn.Module:
    """LeakyReLU, in its cheapest form: slope 0 is ReLU and slope 1 is no activation."""
    if slope == 1:
        return nn.Identity()
    return nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)


def scale_channels(channels: int, width: float) -> int:
    """A channel count under a model's width setting. With fewer than 4, often all go inactive."""
    return max(4, round(channels * width))


def upsample(x: Tensor, factor: int = 2) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


class ConvNormAct(nn.Module):
    """A padded convolution, batch normalisation and an activation (ReLU unless given)."""

    def __init__(
        self,
        channels_in: int,
        channels_out: int,
        kernel: int | Pair = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        act: nn.Module | None = None,
    ) -> None:
        super().__init__()
        rows, columns = (kernel, kernel) if isinstance(kernel, int) else kernel
        # An even kernel as wide as its stride tiles the input, and needs no padding.
        padding = (dilation * ((rows - stride + 1) // 2), dilation * ((columns - stride + 1) // 2))
        self.conv = nn.Conv2d(
            channels_in, channels_out, kernel, stride, padding, dilation, groups, bias=False
        )
        self.norm = nn.BatchNorm2d(channels_out)
        self.act = create_activation(0) if act is None else act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))


class AtrousPyramid(nn.Module):
    """ASPP: a 1x1 convolution beside one dilated 3x3 for each rate, concatenated."""

    def __init__(self, channels_in: int, width: int, rates: Sequence[int], slope: float) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            ConvNormAct(channels_in, width, kernel, dilation=rate, act=create_activation(slope))
            for kernel, rate in [(1, 1), *((3, rate) for rate in rates)]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class ChannelAttention(nn.Module):
    """Squeeze and excitation: scales each channel by a gate computed from the whole frame."""

    def __init__(
        self, channels: int, hidden: int, slope: float = 0, gate: type[nn.Module] = nn.Sigmoid
    ) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.act = create_activation(slope)
        self.expand = nn.Conv2d(hidden, channels, 1)
        self.gate = gate()

    def compute_weights(self, x: Tensor) -> Tensor:
        """The gate: (N, C, 1, 1), 0..1."""
        if self.training:  # The gradient of `mean` is channels-first, and slow to add to the rest.
            pooled = x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3])
        else:
            pooled = x.mean((2, 3), keepdim=True)
        return self.gate(self.expand(self.act(self.reduce(pooled))))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.compute_weights(x)


class DirectionalAttention(nn.Module):
    """Scales each pixel by a gate computed from two crossed pairs of strip convolutions."""

    def __init__(
        self, channels: int, hidden: int, length: int, slope: float, last_slope: float
    ) -> None:
        super().__init__()

        def create_strips(first: Pair, second: Pair) -> nn.Sequential:
            return nn.Sequential(
                ConvNormAct(channels, hidden, first, act=create_activation(slope)),
                ConvNormAct(hidden, 1, second, act=create_activation(last_slope)),
            )

        self.slope, self.last_slope = slope, last_slope
        self.rows_first = create_strips((1, length), (length, 1))
        self.columns_first = create_strips((length, 1), (1, length))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.rows_first(x) + self.columns_first(x))


class SelfAttention(nn.Module):
    """One transformer layer over the pixels of a coarse map.

    It is written with convolutions and batch normalisation, which fold away at export and
    cannot overflow in FP16 as layer normalisation can. A depthwise convolution gives position.
    """

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.position = ConvNormAct(channels, channels, groups=channels, act=create_activation(1))
        self.qkv = ConvNormAct(channels, 3 * channels, 1, act=create_activation(1))
        self.project = ConvNormAct(channels, channels, 1, act=create_activation(1))
        self.widen = ConvNormAct(channels, 2 * channels, 1)
        self.narrow = ConvNormAct(2 * channels, channels, 1, act=create_activation(1))
        for branch_end in (self.project, self.narrow):
            nn.init.constant_(branch_end.norm.weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.position(x)
        query, key, value = self.qkv(x).flatten(2).unflatten(1, (self.heads, -1)).chunk(3, 2)
        weights = (query.transpose(2, 3) * query.shape[2] ** -0.5 @ key).softmax(-1)
        x = x + self.project((value @ weights.transpose(2, 3)).reshape(x.shape))
        return x + self.narrow(self.widen(x))
