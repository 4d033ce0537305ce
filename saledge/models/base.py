"""The base class of every model."""

from typing import Any, ClassVar

from torch import Tensor, nn

from saledge.models.colour import ColourCues


class SaliencyModel(nn.Module):
    """Colour maths, then a network that gives logits, then a sigmoid.

    `config` is a frozen dataclass of JSON values, which with `architecture` rebuilds the model.
    """

    architecture: ClassVar[str]
    config_type: ClassVar[type]
    needs_depth: ClassVar[bool] = False

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.colour = ColourCues()

    def logits(self, cues: Tensor, depth: Tensor | None = None) -> list[Tensor]:
        """(N, 1, H, W) logits; in training mode, coarser side outputs follow them."""
        raise NotImplementedError

    def load_pretrained(self, name: str) -> None:
        """Initialise the backbone from the timm or Hugging Face weights called `name`."""
        raise NotImplementedError

    def count_blocks_above(self, parameter_name: str) -> int:
        """How many transformer blocks follow a parameter, for layer-wise learning-rate decay."""
        return 0

    def from_cues(self, cues: Tensor, depth: Tensor | None = None) -> Tensor:
        """All that follows the colour maths: (N, 6, H, W) cues -> (N, 1, H, W) probabilities."""
        return self.logits(cues, depth)[0].sigmoid()

    def forward(self, image: Tensor, depth: Tensor | None = None) -> Tensor:
        """uint8 (N, H, W, 3) RGB and float (N, 2, H, W) prepared depth -> (N, 1, H, W) in 0..1."""
        return self.from_cues(self.colour(image), depth)
