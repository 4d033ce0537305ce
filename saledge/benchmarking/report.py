"""The report of `saledge bench`: hardware, a table, JSON and a plot."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import cv2

import saledge
from saledge.backends.cpu import get_default_thread_count
from saledge.benchmarking.latency import STAGES, Configuration, Measurement, Settings
from saledge.core import jetson
from saledge.core.versioned import FileFormat
from saledge.evaluation.figures import create_figure
from saledge.evaluation.reports import format_number, format_table

REPORT_NAME = "bench.json"
BENCH_REPORT_FORMAT = FileFormat(
    "is not a report of `saledge bench`", required_keys=("format_version", "results")
)
PACKAGES = (
    *("numpy", "onnxruntime", "torch", "cupy-cuda12x", "cupy-cuda13x"),
    *("tensorrt", "tensorrt-rtx-cu13"),
)


@dataclass(frozen=True)
class Hardware:
    cpu: str
    cores: int
    threads: int
    """Of the `cpu` back end."""
    gpu: str | None
    jetson: str | None
    power_mode: str | None

    def __str__(self) -> str:
        cpu = f"{self.cpu}, cores: {self.cores}, threads: {self.threads}"
        mode = self.power_mode and f"power mode {self.power_mode}"
        return "; ".join(filter(None, (self.jetson, cpu, self.gpu, mode)))


@dataclass(frozen=True)
class BenchReport:
    hardware: Hardware
    versions: dict[str, str]
    runs: int
    warm_up: int
    results: tuple[Measurement, ...]
    data: str | None = None
    """The labelled dataset's directory name, and how many of its images were scored."""
    budget_ms: float | None = None
    best: dict[str, Configuration | None] = field(default_factory=dict)
    """For each frame size, the most accurate configuration within the budget."""
    failures: tuple[str, ...] = ()
    """A missed budget, a regression, a file that cannot be read, or a failed configuration."""
    format_version: int = BENCH_REPORT_FORMAT.version

    @classmethod
    def from_results(
        cls, results: Sequence[Measurement], settings: Settings, data: str | None
    ) -> "BenchReport":
        hardware = Hardware(
            get_cpu_name(),
            cv2.getNumberOfCPUs(),
            settings.threads or get_default_thread_count(),
            next((result.gpu for result in results if result.gpu), None),
            jetson.get_board_name() or None,
            jetson.get_power_mode(),
        )
        return cls(hardware, _get_versions(), settings.runs, settings.warm_up, tuple(results), data)

    @classmethod
    def read(cls, path: Path) -> "BenchReport":
        return BENCH_REPORT_FORMAT.read_record(cls, path)

    def format_text(self) -> str:
        cells = [_format_cells(result) for result in self.results]
        columns = [name for name in cells[0] if any(row[name] != "-" for row in cells)]
        rows = [columns, *([row[name] for name in columns] for row in cells)]
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        lines = [
            str(self.hardware),
            versions,
            f"Milliseconds a call, over {self.runs} calls after {self.warm_up} to warm up. "
            + "Stages are medians."
            + (f" Accuracy is on {self.data}." if self.data else ""),
            "",
            format_table(rows, label_column_count=3),
        ]
        criterion = (
            "The most accurate" if self.data else "Without --data to score them, the largest"
        )
        lines += [
            f"\n{criterion} within {self.budget_ms:g} ms at p99: {best}"
            for best in self.best.values()
            if best
        ]
        return "\n".join(lines)

    def save(self, directory: Path) -> None:
        """Write bench.json and bench.png."""
        BENCH_REPORT_FORMAT.write_record(self, directory / REPORT_NAME)
        self.save_plot(directory / "bench.png")

    def save_plot(self, path: Path) -> None:
        """Each configuration's stages and percentiles; and accuracy against p99, if scored."""
        height = 1.8 + 0.3 * len(self.results)
        with create_figure(path, 11, height + (4 if self.data else 0)) as figure:
            figure.suptitle(str(self.hardware))
            ratios = [height, 4] if self.data else [1]
            panels = figure.subplots(len(ratios), height_ratios=ratios, squeeze=False)[:, 0]
            _plot_stages(panels[0], self.results)
            if self.data:
                _plot_accuracy(panels[1], self.results, self.data)
            for axes in panels:
                if self.budget_ms:
                    axes.axvline(self.budget_ms, color="red", linestyle="--", label="budget")
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)


def _format_cells(result: Measurement) -> dict[str, str]:
    resolved, latency = result.configuration, result.latency_ms
    stages = {name: timing.p50 for name, timing in result.stages_ms.items()}
    return {
        "model": Path(resolved.model).name,
        "backend": resolved.backend,
        "precision": resolved.precision,
        "size": str(resolved.size),
        "frame": resolved.frame_name,
        "batch": str(resolved.batch),
        **{name: format_number(getattr(latency, name), 2) for name in ("p50", "p95", "p99")},
        "fps": format_number(result.fps, 1),
        **{name: format_number(stages.get(name), 2) for name in STAGES},
        "load s": format_number(result.load_s, 2),
        "peak MiB": format_number(result.peak_memory_mib, 0),
        "GPU MiB": format_number(result.gpu_memory_mib, 0),
        "S": format_number(result.accuracy.get("s_measure"), 4),
        "MAE": format_number(result.accuracy.get("mae"), 4),
    }


def _plot_stages(axes: Any, results: Sequence[Measurement]) -> None:
    rows, left = range(len(results)), [0.0] * len(results)
    for stage in STAGES:
        times = [r.stages_ms[stage].p50 if stage in r.stages_ms else 0 for r in results]
        if any(times):
            axes.barh(rows, times, left=left, label=stage)
        left = [start + time for start, time in zip(left, times, strict=True)]
    for name, marker in (("p50", "o"), ("p95", "+"), ("p99", "x")):
        axes.plot([getattr(r.latency_ms, name) for r in results], rows, f"k{marker}", label=name)
    axes.set_yticks(rows, [str(result.configuration) for result in results], fontsize=8)
    axes.set_xlabel("ms a call")
    axes.invert_yaxis()


def _plot_accuracy(axes: Any, results: Sequence[Measurement], data: str) -> None:
    lines: dict[str, list[tuple[float, float | None]]] = {}
    for result in results:
        resolved, point = (
            result.configuration,
            (result.latency_ms.p99, result.accuracy["s_measure"]),
        )
        label = f"{Path(resolved.model).name} {resolved.backend} {resolved.precision}"
        label += f" {resolved.frame_name} x{resolved.batch}"
        lines.setdefault(label, []).append(point)
        axes.annotate(str(resolved.size), point, (4, 4), textcoords="offset points", fontsize=8)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), "o-", label=label)
    axes.set(xlabel="p99, ms a call", ylabel=f"S-measure on {data}")


def get_cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return name[1].strip() if name else platform.processor() or platform.machine()


def _get_versions() -> dict[str, str]:
    versions = {
        "saledge": saledge.__version__,
        "system": platform.platform(),
        "python": platform.python_version(),
        "opencv": cv2.__version__,
    }
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
