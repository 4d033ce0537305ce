"""The report of `saledge eval`: a table, JSON and plots."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saledge.core.errors import InputError
from saledge.core.versioned import FileFormat
from saledge.evaluation.figures import plot_curves, plot_worst_images
from saledge.evaluation.reports import format_number, format_table
from saledge.evaluation.scoring import METRICS, Scores, Source
from saledge.media.datasets import Sample, find_samples

SCORE_REPORT_FORMAT = FileFormat()


@dataclass(frozen=True)
class ScoreReport:
    scores: Scores
    data: Sequence[Path]
    subject: Mapping[str, Any]
    """What was scored: `maps`, or the `model` with its back end, precision and size."""
    source: Source
    """Recomputes the worst maps for `save`."""

    @property
    def title(self) -> str:
        failed = len(self.scores.failures)
        count = f"{len(self.scores.samples)} images" + (
            f" ({failed} more failed)" if failed else ""
        )
        subject, roots = " ".join(map(str, self.subject.values())), ", ".join(map(str, self.data))
        return f"{subject} on {count} of {roots}"

    def summary(self) -> dict[str, Any]:
        return {
            "format_version": SCORE_REPORT_FORMAT.version,
            "data": [str(root) for root in self.data],
            **self.subject,
            "images": len(self.scores.samples),
            "failed": self.scores.failures,
            **self.scores.summary(),
        }

    def format_text(self) -> str:
        image_metrics = self.scores.summary()
        rows = [(name, format_number(image_metrics[key], 4)) for key, name in METRICS.items()]
        return f"{self.title}\n{format_table(rows)}"

    def save(self, directory: Path, worst: int) -> None:
        """Write scores.json, curves.png and worst.png."""
        scores = self.scores
        curves = {name: curve.tolist() for name, curve in scores.curves._asdict().items()}
        rows = [
            {"name": s.name, "mask": str(s.mask), **row}
            for s, row in zip(scores.samples, scores.image_metrics, strict=True)
        ]
        record = {**self.summary(), "curves": curves, "per_image": rows}
        SCORE_REPORT_FORMAT.write_record(record, directory / "scores.json")
        plot_curves(scores, self.title, directory / "curves.png")
        photos = {sample.mask: sample.image for sample in self._find_photos()}
        plot_worst_images(scores, self.source, worst, directory / "worst.png", photos)

    def _find_photos(self) -> Sequence[Sample]:
        if "maps" not in self.subject:
            return self.scores.samples
        with suppress(InputError):  # Scoring maps needs only masks, so a set may lack its photos.
            return find_samples(self.data[0], with_depth=False)
        return []


def check_output_directory(output_directory: Path, samples: Sequence[Sample]) -> None:
    """Reject an input directory: plots could overwrite an input, or be read as inputs later."""
    directories = {
        path.parents[sample.name.count("/")]
        for sample in samples
        for path in (sample.image, sample.mask, sample.depth)
        if path
    }
    for directory in sorted(directories):
        if output_directory.resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"--out {output_directory} is in {directory}, which holds inputs: "
                "choose another directory"
            )
