"""Jetson board detection. The results are empty on other hosts, and in some containers."""

import re
from pathlib import Path

BOARD = Path("/proc/device-tree/model")
RELEASE = Path("/etc/nv_tegra_release")
POWER_MODES = Path("/etc/nvpmodel.conf")
POWER_STATUS = Path("/var/lib/nvpmodel/status")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def get_board_name() -> str:
    """The model's name, as in "NVIDIA Jetson AGX Orin Developer Kit"."""
    name = _read_text(BOARD).strip("\0\n ")
    return name if re.search("NVIDIA|Jetson", name) else ""


def get_linux_release() -> str:
    """The version of Jetson Linux, as in "36.4.3"."""
    match = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", _read_text(RELEASE))
    return f"{match[1]}.{match[2]}" if match else ""


def list_power_modes() -> dict[int, str]:
    """The modes that `nvpmodel -m` takes, by number."""
    match = re.findall(
        r"^< POWER_MODEL ID=(\d+) NAME=(\S+) >", _read_text(POWER_MODES), re.MULTILINE
    )
    return {int(number): name for number, name in match}


def get_power_mode() -> str | None:
    """The name of the current mode, as in "15W" or "MAXN_SUPER"."""
    match = re.search(r"pmode:(\d+)", _read_text(POWER_STATUS))
    return list_power_modes().get(int(match[1])) if match else None


def get_fastest_power_mode() -> tuple[int, str] | None:
    """The number and name of an uncapped mode, or else of the one with the most watts."""

    def rank_mode(mode: tuple[int, str]) -> tuple[bool, bool, int]:
        watts = re.search(r"(\d+)W", mode[1])
        return "MAXN" in mode[1], "SUPER" in mode[1], int(watts[1]) if watts else 0

    return max(list_power_modes().items(), key=rank_mode, default=None)
