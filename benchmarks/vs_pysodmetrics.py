"""saledge's metrics against PySODMetrics: the time on one thread, and the largest difference.

    pip install --no-deps pysodmetrics && pip install scipy scikit-image scikit-learn
    python -m benchmarks.vs_pysodmetrics ECSSD [--limit N]

`--no-deps` keeps its pins from downgrading NumPy and OpenCV. Both sides get the bundled model's
maps, already in memory.
"""

import time
from pathlib import Path
from typing import Any

import cv2
import py_sod_metrics

import saledge
from benchmarks.result_files import create_parser, report_rows, round_value
from saledge.evaluation.scoring import Pair, Scores, predict_pair, score_pair
from saledge.media.datasets import Sample, find_samples, select_evenly


def compute_metrics(samples: list[Sample], pairs: list[Pair]) -> dict[str, Any]:
    scores = Scores()
    for sample, pair in zip(samples, pairs, strict=True):
        scores.add_sample(sample, *score_pair(*pair))
    return scores.summary()


def compute_reference_metrics(pairs: list[Pair]) -> dict[str, Any]:
    handlers = {
        "f": py_sod_metrics.FmeasureHandler(with_dynamic=True, with_adaptive=True, beta=0.3),
        "iou": py_sod_metrics.IOUHandler(with_dynamic=False, with_adaptive=False, with_binary=True),
    }
    meters = [
        py_sod_metrics.MAE(),
        py_sod_metrics.Smeasure(),
        py_sod_metrics.Emeasure(),
        py_sod_metrics.WeightedFmeasure(),
    ]
    meters.append(py_sod_metrics.FmeasureV2(handlers))
    for saliency, mask in pairs:
        probability = saliency / 255
        for meter in meters:
            meter.step(probability, mask, normalize=False)
    actual = {key: value for meter in meters for key, value in meter.get_results().items()}
    metrics = {"mae": actual["mae"], "s_measure": actual["sm"], "weighted_f": actual["wfm"]}
    for name, curve, adaptive in (
        ("f", actual["f"]["dynamic"], actual["f"]["adaptive"]),
        ("e", actual["em"]["curve"], actual["em"]["adp"]),
    ):
        metrics |= {f"max_{name}": curve.max(), f"mean_{name}": curve.mean()}
        metrics[f"adaptive_{name}"] = adaptive
    return metrics | {"iou": actual["iou"]["binary"]}


def main() -> None:
    parser = create_parser(__doc__, model=None)
    parser.add_argument("data", type=Path, help="a labelled directory")
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_args()
    samples = select_evenly(find_samples(arguments.data, with_depth=False), arguments.limit)
    with saledge.load(backend="cpu") as detector:
        pairs = [predict_pair(detector, sample) for sample in samples]
    cv2.setNumThreads(1)
    started = time.process_time()
    actual = compute_metrics(samples, pairs)
    between = time.process_time()
    expected = compute_reference_metrics(pairs)
    elapsed, reference_elapsed = between - started, time.process_time() - between
    row = {
        "Images": len(pairs),
        "saledge, ms an image": round_value(1000 * elapsed / len(pairs), 1),
        "PySODMetrics, ms an image": round_value(1000 * reference_elapsed / len(pairs), 1),
        "Ratio": round_value(reference_elapsed / elapsed, 1),
        "Largest difference": f"{max(abs(actual[key] - expected[key]) for key in expected):.0e}",
    }
    report_rows("metrics_speed", "pysodmetrics", [row], arguments.save, ["pysodmetrics"])


if __name__ == "__main__":
    main()
