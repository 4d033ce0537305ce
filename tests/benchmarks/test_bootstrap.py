import numpy as np
import pytest

from benchmarks.bootstrap import compute_mean_interval


def test_the_interval_is_about_two_standard_errors_to_each_side_and_repeats():
    values = np.random.default_rng(1).normal(3, 2, 400)
    reach = 1.96 * values.std() / 20
    low, high = compute_mean_interval(values)
    assert (low, high) == pytest.approx((values.mean() - reach, values.mean() + reach), abs=0.01)
    assert compute_mean_interval(list(values)) == (low, high)
