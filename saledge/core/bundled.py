"""The paths of the data that ships with the package."""

from pathlib import Path
from typing import Literal

PACKAGE = Path(__file__).resolve().parent.parent
DEFAULT_MODEL = "mcsnet-lite"
WEIGHTS = PACKAGE / "weights"


def get_bundled_directory(name: Literal["kernels", "build", "calibration"]) -> Path:
    """The checkout's directory of this name, or the wheel's copy of it in `saledge/data`."""
    copy = PACKAGE / "data" / name
    return copy if copy.is_dir() else PACKAGE.parent / name
