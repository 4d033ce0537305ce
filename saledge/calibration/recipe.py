"""A calibration's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from saledge.core.errors import InputError
from saledge.core.settings import parse_table, read_table

Method = Literal["minmax", "percentile", "entropy", "mse"]

MIN_FRAMES = 16
DEFAULT_S_DROP = 0.003
DEFAULT_DISAGREEMENT = 0.01


@dataclass(frozen=True)
class CalibrationRecipe:
    frames: int = 256
    """At most this many are used, a quarter of them held out."""
    sizes: tuple[int, ...] = ()
    """Ranges are collected at the first, and the budget holds at each. Empty for the default."""
    max_drop: float | None = None
    min_int8: float = 0.8
    """The minimum fraction of the multiply-adds to run in INT8."""
    methods: tuple[Method, ...] = ("mse", "minmax", "percentile", "entropy")
    """The first of them ranks the layers."""
    keep_float: tuple[str, ...] = ()
    """Layers to leave in float regardless of sensitivity, for example for speed."""
    use_masks: bool = True
    depth_scale: float | None = None

    def __post_init__(self) -> None:
        if self.frames < MIN_FRAMES:
            raise InputError(f"frames must be at least {MIN_FRAMES}, got {self.frames}")
        if self.max_drop is not None and not 0 <= self.max_drop <= 1:
            raise InputError(f"max_drop must be in [0, 1], got {self.max_drop}")
        if not 0 < self.min_int8 <= 1:
            raise InputError(f"min_int8 must be in (0, 1], got {self.min_int8}")
        if not self.methods:
            raise InputError("methods must list at least one method, got []")

    def get_budget(self, has_masks: bool) -> float:
        default = DEFAULT_S_DROP if has_masks else DEFAULT_DISAGREEMENT
        return default if self.max_drop is None else self.max_drop


def read_recipe(path: Path) -> CalibrationRecipe:
    return parse_table(CalibrationRecipe, read_table(path), str(path))
