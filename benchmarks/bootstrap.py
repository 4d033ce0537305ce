"""The confidence interval of a mean over a dataset's images."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000


def compute_mean_interval(values: ArrayLike) -> tuple[float, float]:
    """The seeded 95% percentile bootstrap interval of the mean of (N,) values.

    To compare two models, pass their differences, image by image.
    """
    sample, rng = np.asarray(values, np.float64), np.random.default_rng(0)
    means = [rng.choice(sample, len(sample)).mean() for _ in range(RESAMPLES)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def summarise_differences(differences: ArrayLike, decimals: int) -> list[float]:
    """A result cell: the mean of (N,) `differences`, then the bounds of its 95% interval."""
    values = np.mean(differences), *compute_mean_interval(differences)
    return [round(float(value), decimals) for value in values]
