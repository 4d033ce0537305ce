"""Engine targets: how to build for one kind of device. The bundled ones are `build/*.toml`."""

import re
from dataclasses import dataclass
from pathlib import Path

from saledge.core.bundled import get_bundled_directory
from saledge.core.errors import InputError
from saledge.core.versioned import FileFormat

TARGET_FORMAT = FileFormat(required_keys=())
_RANGES = {"workspace_mib": range(16, 2**20 + 1), "optimization_level": range(6)}


@dataclass(frozen=True)
class Target:
    description: str
    compute_capability: str
    """Major and minor, as in "8.9"."""
    workspace_mib: int = 2048
    """The most scratch memory that one layer may ask for."""
    optimization_level: int = 3
    """TensorRT's, from 0 to 5: higher levels try more kernels, and take longer to build."""
    board: str = ""
    """Words in a Jetson's model name, which distinguish boards of one compute capability."""
    format_version: int = TARGET_FORMAT.version

    @property
    def settings(self) -> tuple[str, int, int]:
        """The fields that affect the engine."""
        return self.compute_capability, self.workspace_mib, self.optimization_level


def list_bundled_targets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_bundled_directory("build").glob("*.toml"))}


def load_target(name: str | Path) -> Target:
    """A bundled target by its name, or a target file."""
    bundled = list_bundled_targets()
    path = bundled.get(str(name), Path(name))
    if not path.suffix and not path.is_file():
        raise InputError(
            f"there is no target {str(name)!r}: give a .toml file, or one of {', '.join(bundled)}"
        )
    target = TARGET_FORMAT.read_record(Target, path)
    if not re.fullmatch(r"\d+\.\d", target.compute_capability):
        raise InputError(
            f'{path}: compute_capability must look like "8.9", got {target.compute_capability!r}'
        )
    for key, allowed in _RANGES.items():
        if (value := getattr(target, key)) not in allowed:
            raise InputError(f"{path}: {key} must be in [{allowed[0]}, {allowed[-1]}], got {value}")
    return target


def select_target(compute_capability: str, board: str = "") -> Target:
    """The bundled target that fits a device, or default settings for one that has none."""
    targets = map(load_target, list_bundled_targets().values())
    compatible = [target for target in targets if target.compute_capability == compute_capability]
    named = [target for target in compatible if target.board and target.board in board]
    # Containers hide the board's name. The smallest workspace suits every board.
    return min(
        named or compatible,
        key=lambda target: target.workspace_mib,
        default=Target("this GPU", compute_capability),
    )
