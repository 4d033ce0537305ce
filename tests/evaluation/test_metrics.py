import json
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest

from saledge.core.errors import InputError
from saledge.evaluation import metrics
from saledge.evaluation.scoring import Scores, score_pair
from saledge.media.datasets import Sample

RECORDED = Path(__file__).with_name("pysodmetrics_1.6.2.json")
"""`reference(*pair)` for each of `PAIRS`, so that agreement is tested without the library too."""


def make_pairs():
    """Whole-number patterns, which no release of NumPy or OpenCV can change."""
    y, x = np.mgrid[:47, :61]
    noise = ((x * x * 31 + y * y * 17 + x * y * 7) % 256).astype(np.uint8)
    radius = (x - 36) ** 2 + (y - 20) ** 2
    disc, soft = radius < 150, np.clip(400 - 2 * radius, 0, 255).astype(np.uint8)
    white = np.full_like(noise, 255)
    return {
        "soft": (soft, disc),
        "noisy": (soft // 2 + noise // 2, disc),
        "dim": (soft // 5, disc),
        "perfect": (disc * white, disc),
        "inverted": (~disc * white, disc),
        "black": (white * 0, disc),
        "white": (white, disc),
        "speckled mask": (noise, noise[::-1] > 240),
        "at the border": (noise, (x < 9) | (y > 40)),
        "one pixel": (noise, radius == 0),
        "empty mask": (soft, radius < 0),
        "both empty": (white * 0, radius < 0),
        "full mask": (noise, radius >= 0),
    }


PAIRS = make_pairs()


def compute_reference_metrics(*pairs):
    library = pytest.importorskip("py_sod_metrics")
    handlers = {
        "f": library.FmeasureHandler(with_dynamic=True, with_adaptive=True, beta=0.3),
        "iou": library.IOUHandler(with_dynamic=False, with_adaptive=False, with_binary=True),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = ("MAE", "Smeasure", "Emeasure", "WeightedFmeasure", "Fmeasure")
        meters = [*(getattr(library, name)() for name in names), library.FmeasureV2(handlers)]
    results = {}
    for meter in meters:
        for saliency, mask in pairs:
            meter.step(saliency / 255, mask, normalize=False)
        results |= meter.get_results()
    return {
        "mae": results["mae"],
        "s_measure": results["sm"],
        "max_f": results["f"]["dynamic"].max(),
        "mean_f": results["f"]["dynamic"].mean(),
        "adaptive_f": results["f"]["adaptive"],
        "weighted_f": results["wfm"],
        "max_e": results["em"]["curve"].max(),
        "mean_e": results["em"]["curve"].mean(),
        "adaptive_e": results["em"]["adp"],
        "iou": results["iou"]["binary"],
        "mean_precision": results["pr"]["p"].mean(),
        "mean_recall": results["pr"]["r"].mean(),
    }


def compute_metrics(*pairs):
    scores = Scores()
    for pair in pairs:
        scores.add_sample(Sample("", Path(), Path()), *score_pair(*pair))
    means = {
        f"mean_{name}": getattr(scores.curves, name).mean() for name in ("precision", "recall")
    }
    return scores.summary() | means


def assert_agrees(actual, expected):
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def create_random_pair(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(8, 120, 2).tolist())
    field = cv2.resize(rng.normal(size=(5, 5)), size, interpolation=cv2.INTER_CUBIC)
    saliency = np.clip((field + rng.normal(0, rng.uniform(0, 0.6), field.shape)) * 250, 0, 255)
    return saliency.astype(np.uint8), field > 0.5


@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_recorded_pysodmetrics_results(name):
    assert_agrees(compute_metrics(PAIRS[name]), json.loads(RECORDED.read_text())[name])


def test_agrees_with_pysodmetrics_on_each_image_and_on_the_set():
    pairs = [*PAIRS.values(), *map(create_random_pair, range(40))]
    for pair in pairs:
        assert_agrees(compute_metrics(pair), compute_reference_metrics(pair))
    assert_agrees(compute_metrics(*pairs), compute_reference_metrics(*pairs))


def test_agrees_with_pysodmetrics_on_a_very_wide_image():
    pair = tuple(np.tile(plane, (1, 130)) for plane in PAIRS["noisy"])
    assert_agrees(compute_metrics(pair), compute_reference_metrics(pair))


@pytest.mark.parametrize("name", ["soft", "noisy", "perfect", "inverted", "black"])
def test_areas_agree_with_scikit_learn(name):
    library = pytest.importorskip("sklearn.metrics")
    saliency, mask = (plane.ravel() for plane in PAIRS[name])
    expected = {
        "pr_auc": library.average_precision_score(mask, saliency),
        "roc_auc": library.roc_auc_score(mask, saliency),
    }
    assert_agrees(compute_metrics(PAIRS[name]), expected)


def test_areas_match_precomputed_values():
    pair = np.uint8([[200, 100], [100, 0]]), np.bool_([[1, 1], [0, 0]])
    assert_agrees(
        compute_metrics(pair), {"pr_auc": (1 + 2 / 3) / 2, "roc_auc": 3.5 / 4, "iou": 0.5}
    )


def test_areas_exclude_images_where_undefined():
    assert (
        compute_metrics(PAIRS["empty mask"])["roc_auc"]
        is compute_metrics(PAIRS["empty mask"])["pr_auc"]
        is None
    )
    assert compute_metrics(PAIRS["empty mask"], PAIRS["perfect"])["roc_auc"] == 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (6, 6)])
def test_an_object_in_the_last_corner_scores_perfectly(shape):
    mask = np.zeros(shape, bool)
    mask[-1, -1] = True
    assert_agrees(
        compute_metrics((mask * np.uint8(255), mask)), {"s_measure": 1, "mae": 0, "weighted_f": 1}
    )


def test_single_metric_functions_match_on_strided_arrays():
    pair = tuple(plane.T[::-1] for plane in PAIRS["noisy"])
    expected = compute_metrics(tuple(plane.copy() for plane in pair))
    assert compute_metrics(pair) == pytest.approx(expected)
    assert metrics.compute_mae(*pair) == pytest.approx(expected["mae"])
    assert metrics.compute_s_measure(*pair) == pytest.approx(expected["s_measure"])


def test_counts_stay_exact_beyond_float32():
    shape = (4099, 4099)
    assert metrics.count_levels(np.zeros(shape, np.uint8), np.zeros(shape, bool))[0, 0] == 4099**2


def test_float_map_or_shape_mismatch_raises():
    saliency, mask = PAIRS["soft"]
    for wrong in (saliency / 255, saliency[1:]):
        with pytest.raises(InputError, match="uint8 map and a bool mask of one shape"):
            metrics.compute_mae(wrong, mask)
