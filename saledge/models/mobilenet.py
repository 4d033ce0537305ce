"""The trunk of MobileNetV3-Large (Howard et al., 2019), without its last expansion.

timm's model cannot replace it, and timm is imported only for the pretrained weights:

- timm requires torchvision, which must be built for the installed PyTorch. On Jetson, pip would
  replace JetPack's PyTorch, which the `cuda` back end needs, to satisfy PyPI's torchvision.
- Model files and range tables store these module names (`stages.0.1.expand.conv`), not timm's
  (`blocks.1.0.conv_pw`).
- The `cuda` back end replaces `ConvNormAct` modules with fused kernels, and timm's blocks have no
  module that holds a convolution together with its normalisation.
"""

from typing import NamedTuple

from torch import Tensor, nn

from saledge.models.blocks import ChannelAttention, ConvNormAct, create_activation


class Layer(NamedTuple):
    kernel: int
    expanded: int
    channels: int
    squeezed: int = 0


STEM_CHANNELS = 16
STAGES = (
    (Layer(3, 16, 16), Layer(3, 64, 24), Layer(3, 72, 24)),
    (Layer(5, 72, 40, 24), Layer(5, 120, 40, 32), Layer(5, 120, 40, 32)),
    (
        Layer(3, 240, 80),
        Layer(3, 200, 80),
        Layer(3, 184, 80),
        Layer(3, 184, 80),
        Layer(3, 480, 112, 120),
        Layer(3, 672, 112, 168),
    ),
    (Layer(5, 672, 160, 168), Layer(5, 960, 160, 240), Layer(5, 960, 160, 240)),
)
CHANNELS = tuple(stage[-1].channels for stage in STAGES)
"""At strides 4, 8, 16 and 32."""


class InvertedResidual(nn.Module):
    def __init__(self, channels_in: int, layer: Layer, stride: int, act: nn.Module) -> None:
        super().__init__()
        wide = layer.expanded
        self.expand = (
            nn.Identity() if wide == channels_in else ConvNormAct(channels_in, wide, 1, act=act)
        )
        self.depthwise = ConvNormAct(wide, wide, layer.kernel, stride=stride, groups=wide, act=act)
        self.attention = (
            ChannelAttention(wide, layer.squeezed, gate=nn.Hardsigmoid)
            if layer.squeezed
            else nn.Identity()
        )
        self.project = ConvNormAct(wide, layer.channels, 1, act=create_activation(1))
        self.has_skip = stride == 1 and channels_in == layer.channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.attention(self.depthwise(self.expand(x))))
        return x + y if self.has_skip else y


class MobileNetV3(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvNormAct(3, STEM_CHANNELS, stride=2, act=nn.Hardswish())
        self.stages = nn.ModuleList()
        channels = STEM_CHANNELS
        for index, layers in enumerate(STAGES):
            act = create_activation(0) if index < 2 else nn.Hardswish()
            strided_index = 1 if index == 0 else 0
            stage = nn.Sequential()
            for layer_index, layer in enumerate(layers):
                stage.append(
                    InvertedResidual(channels, layer, 2 if layer_index == strided_index else 1, act)
                )
                channels = layer.channels
            self.stages.append(stage)

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """Normalised (N, 3, H, W) -> features at strides 4, 8, 16 and 32."""
        x, features = self.stem(rgb), []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features

    def load_pretrained(self, name: str) -> None:
        """Copy the weights of timm's `mobilenetv3_large_100.*`, whose layers run in this order."""
        import timm

        pretrained = timm.create_model(name, pretrained=True).state_dict().values()
        self.load_state_dict(dict(zip(self.state_dict(), pretrained, strict=False)))
