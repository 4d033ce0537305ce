"""The effect of depth: an RGB-D model against an RGB model, on the same RGB-D images.

python -m benchmarks.rgbd accuracy SET... [--name LABEL] [--precision int8]      the sets are pooled
python -m benchmarks.rgbd latency DIRECTORY       a sensor's images/ and depths/
python -m benchmarks.rgbd distances DIRECTORY [--depth-scale S]      a sensor's images/ and depths/
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import saledge
from benchmarks.bootstrap import summarise_differences
from benchmarks.result_files import Row, create_parser, get_model_name, report_rows, round_value
from benchmarks.robustness import Pixels, add_noise
from benchmarks.timing import measure_seconds
from saledge.backends.cpu import get_default_thread_count
from saledge.evaluation.scoring import Pair, Scores, score_samples
from saledge.media.datasets import Sample, find_samples, index_files_by_name, read_sample
from saledge.media.frame import Frame, as_frame
from saledge.media.resize import enlarge

Transform = Callable[[Pixels], Pixels]


def predict_transformed(
    detector: saledge.Detector, colour: Transform, depth: Transform, sample: Sample
) -> Pair:
    frame, mask = read_sample(sample)
    saliency = detector(colour(frame.to_bgr()), depth(frame.depth)).map
    return enlarge(saliency, *mask.shape), mask


def keep_plane(plane: Pixels) -> Pixels:
    return plane


def darken_image(image: Pixels) -> Pixels:
    """Levels x 0.1, and noise of deviation 4."""
    return add_noise(image / 10, 4, np.random.default_rng(0))


DEPTH_TRANSFORMS: dict[str, Transform] = {
    "true": keep_plane,
    "upside down": partial(np.rot90, k=2),
    "all holes": np.zeros_like,
}


def measure_accuracy(
    rgb: saledge.Detector, rgbd: saledge.Detector, datasets: list[Path]
) -> Iterator[Row]:
    samples = [sample for dataset in datasets for sample in find_samples(dataset)]
    for lighting, colour in {"normal": keep_plane, "dark": darken_image}.items():
        reference = score_samples(partial(predict_transformed, rgb, colour, keep_plane), samples)
        yield create_row(rgb, lighting, None, reference, reference)
        for name, depth in DEPTH_TRANSFORMS.items():
            scores = score_samples(partial(predict_transformed, rgbd, colour, depth), samples)
            yield create_row(rgbd, lighting, name, scores, reference)


def create_row(
    detector: saledge.Detector, lighting: str, depth: str | None, scores: Scores, reference: Scores
) -> Row:
    row = {"Lighting": lighting, "Model": detector.info.architecture}
    row |= {"Precision": detector.precision, "Depth": depth}
    for metric, heading, decimals in (("mae", "MAE", 4), ("s_measure", "S", 3)):
        differences = scores.each(metric) - reference.each(metric)
        row[heading] = round_value(scores.each(metric).mean(), decimals)
        row[f"Change in {heading}"] = (
            summarise_differences(differences, decimals) if depth else None
        )
    return row


def read_sensor_frames(directory: Path, depth_scale: float | None) -> dict[str, Frame]:
    depths = index_files_by_name(directory / "depths")
    return {
        name: as_frame(image, depths[name], depth_scale=depth_scale)
        for name, image in index_files_by_name(directory / "images").items()
    }


def measure_distances(detector: saledge.Detector, frames: dict[str, Frame]) -> Iterator[Row]:
    """Each largest object's distance, against the median of the raw depth under its full mask."""
    for name, frame in frames.items():
        result = detector(frame)
        metres = frame.depth * frame.metres_per_unit
        others = (np.rint(metres * 5000).astype(np.uint16), metres.astype(np.float32))
        max_change = max(
            cv2.absdiff(
                detector(frame.pixels, x, pixel_format=frame.pixel_format).map, result.map
            ).max()
            for x in others
        )
        for largest in result.objects()[:1]:
            _, regions, stats, _ = cv2.connectedComponentsWithStats(result.mask().view(np.uint8))
            inside = regions == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
            raw = np.median(metres[inside & (metres > 0)])
            yield {
                "Frame": name,
                "Distance error, mm": round(1000 * abs(largest.distance_m - float(raw))),
                "Largest change of the map, levels": int(max_change),
            }


def measure_latency(rgb: saledge.Detector, rgbd: saledge.Detector, frame: Frame) -> Iterator[Row]:
    """Short interleaved rounds, so that both models run under the same host load."""
    calls = [lambda detector=detector: detector(frame).map for detector in (rgb, rgbd)]
    rounds = np.array([[measure_seconds(call, 15) for call in calls] for _ in range(30)])
    rgb_ms, rgbd_ms = 1000 * np.median(rounds, 0)
    yield {
        "Frame": f"{frame.width}\N{MULTIPLICATION SIGN}{frame.height}",
        "RGB, ms": round_value(rgb_ms, 2),
        "RGB-D, ms": round_value(rgbd_ms, 2),
        "Ratio": round_value(np.median(rounds[:, 1] / rounds[:, 0]), 2),
    }


def main() -> None:
    parser = create_parser(__doc__, "hanet-lite")
    parser.add_argument("part", choices=["accuracy", "latency", "distances"])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--rgb", default="mcsnet-lite", help="the RGB model to compare with")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "int8"])
    parser.add_argument("--name", help="the pooled datasets' label in the table")
    parser.add_argument("--depth-scale", type=float)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    name, directories = get_model_name(arguments.model), arguments.directories
    threads = arguments.threads or get_default_thread_count()
    load = partial(saledge.load, backend="cpu", precision=arguments.precision, threads=threads)
    with load(arguments.rgb) as rgb, load(arguments.model) as rgbd:
        if arguments.part == "accuracy":
            dataset = arguments.name or ", ".join(directory.name for directory in directories)
            key, labels = f"{name} {dataset}", {"Dataset": dataset}
            rows = measure_accuracy(rgb, rgbd, directories)
        elif arguments.part == "latency":
            frame, *_ = read_sensor_frames(directories[0], arguments.depth_scale).values()
            key, labels = f"{name} {threads}", {"Model": name, "Threads": threads}
            rows = measure_latency(rgb, rgbd, frame)
        else:
            key, labels = name, {"Model": name}
            rows = (
                row
                for directory in directories
                for row in measure_distances(
                    rgbd, read_sensor_frames(directory, arguments.depth_scale)
                )
            )
        key, rows = f"{key} {arguments.precision}", [labels | row for row in rows]
        report_rows(f"rgbd_{arguments.part}", key, rows, arguments.save)


if __name__ == "__main__":
    main()
