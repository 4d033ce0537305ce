"""Plots of a dataset's scores: its curves, and a contact sheet of its worst images."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from saledge.core.files import stage_atomic_write
from saledge.evaluation.scoring import Scores, Source
from saledge.media.image.reading import read_image
from saledge.media.resize import resize_to_square

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL_PX = 192
SHEET_COLUMNS = 3
DPI = 100


@contextmanager
def create_figure(path: Path, width_in: float, height_in: float) -> Iterator["Figure"]:
    """A figure that is written to `path` after the block. It needs no display."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Labels hold users' file names, in any script.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width_in, height_in), dpi=DPI, layout="constrained")
        yield figure
        with stage_atomic_write(path) as temporary_path:
            figure.savefig(temporary_path)


def plot_curves(scores: Scores, title: str, path: Path) -> None:
    """The mean precision-recall, ROC and F curves."""
    curves = scores.curves
    panels = (
        ("recall", curves.recall, "precision", curves.precision),
        ("false positive rate", curves.false_positive_rate, "recall", curves.recall),
        ("threshold", np.arange(256.0), "F-measure", curves.f_measure),
    )
    with create_figure(path, 12, 4) as figure:
        figure.suptitle(title)
        for axes, (x_label, x, y_label, y) in zip(figure.subplots(1, 3), panels, strict=True):
            axes.plot(x, y)
            axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, max(1, x.max())), ylim=(0, 1))
            axes.grid(alpha=0.3)


def plot_worst_images(
    scores: Scores, source: Source, count: int, path: Path, photos: Mapping[Path, Path]
) -> None:
    """Photo, mask and map of the worst images. `photos` maps a mask's path to its photo's."""
    indices = scores.find_worst_indices(count)
    columns = min(SHEET_COLUMNS, len(indices))
    rows, inches = -(-len(indices) // columns), THUMBNAIL_PX / DPI
    with create_figure(path, columns * 3 * inches, rows * (inches + 0.3)) as figure:
        for cell, index in enumerate(indices, 1):
            sample, image_metrics = scores.samples[index], scores.image_metrics[index]
            saliency, mask = source(sample)
            panels = [np.dstack([plane] * 3) for plane in (mask * np.uint8(255), saliency)]
            if sample.mask in photos:
                panels.insert(0, read_image(photos[sample.mask])[:, :, ::-1].copy())
            axes = figure.add_subplot(rows, columns, cell)
            axes.imshow(np.hstack([resize_to_square(panel, THUMBNAIL_PX) for panel in panels]))
            caption = f"S {image_metrics['s_measure']:.3f}, MAE {image_metrics['mae']:.3f}"
            axes.set_title(f"{sample.name[-48:]}: {caption}", fontsize=9)
            axes.set_axis_off()
