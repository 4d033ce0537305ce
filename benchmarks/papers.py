"""The papers' models at reduced size: against a centre blob, and against their own ablations.

    python -m benchmarks.papers mcsnet --data DUTS-TR --test ECSSD -o runs
    python -m benchmarks.papers hanet --data DUTS-TR-depth --extra NLPR-train \\
        --test NJU2K DUT-RGBD DES SSD --test NLPR-test --near-is-dark DES SSD -o runs

The directories of one `--test` are pooled. A model already in the output directory is only scored.
`--epochs N` trains the paper's model alone, without its ablation, for that many epochs.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

import saledge
from benchmarks.bootstrap import summarise_differences
from benchmarks.papers_scenes import (
    Scene,
    add_near_object,
    find_near_object,
    fit_centre_blobs,
    read_scene,
)
from benchmarks.result_files import (
    Row,
    create_parser,
    report_rows,
    round_value,
)
from saledge.core.settings import read_table
from saledge.evaluation.metrics import compute_s_measure
from saledge.evaluation.scoring import Pair, Scores, score_detector, score_samples
from saledge.media.datasets import Sample, find_samples, read_mask
from saledge.media.depth import sample_nearest
from saledge.media.resize import enlarge, resize_to_square
from saledge.models.weights import load_model
from saledge.training.augmentation.examples import read_labelled_image
from saledge.training.recipe import BUNDLED

ARMS: dict[str, dict[str, dict[str, Any]]] = {
    "mcsnet": {"mcsnet": {}, "mcsnet-rgb": {"svl": False}},
    "hanet": {"hanet": {}, "hanet-depth": {"rgb_attention": False, "width": 0.1875}},
}
"""Changes to the small recipe's config: none, then the ablation, at equal multiply-adds."""
STORED_SIDE = 96
COLUMNS = {"s_measure": "S", "mae": "MAE", "max_f": "max F"}
PAIRED = ("s_measure", "mae")


def write_resized_dataset(source: Path, out: Path) -> Path:
    """A small square copy of a set, which fits in memory and costs little to decode."""
    if out.exists():
        return out
    partial_directory = out.with_name(f"{out.name}.partial")
    for sample in find_samples(source):
        image, mask, depth = read_labelled_image(sample)
        planes = {
            "images": resize_to_square(image, STORED_SIDE)[..., ::-1],
            "masks": (resize_to_square(mask, STORED_SIDE) > 127) * np.uint8(255),
        }
        if depth is not None:
            planes["depths"] = sample_nearest(depth, STORED_SIDE, STORED_SIDE)
        for directory, plane in planes.items():
            path = partial_directory / directory / f"{sample.name}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), plane)
    return partial_directory.rename(out)


def run_saledge(*arguments: object) -> float:
    """The CPU minutes that the command took, user plus system."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "saledge", *map(str, arguments)], check=True)
    after = os.times()
    user = after.children_user - before.children_user
    return (user + after.children_system - before.children_system) / 60


def train_arm(paper: str, arm: str, epochs: int | None, sets: Sequence[Path], out: Path) -> Path:
    """The arm's ONNX file, trained and exported unless it is there."""
    run = out / (f"{arm}-{epochs}-epochs" if epochs else arm)
    model, recipe = run.with_suffix(".onnx"), run.with_suffix(".json")
    if not model.exists():
        table = read_table(BUNDLED / f"{paper}-small.toml")
        table["epochs"] = epochs or table["epochs"]
        recipe.write_text(json.dumps(table | {"config": table["config"] | ARMS[paper][arm]}))
        extra = [f"--extra={directory}" for directory in sets[1:]]
        minutes = run_saledge("train", recipe, "--data", sets[0], *extra, "-o", run)
        print(f"{arm}: trained for {minutes:.1f} CPU minutes", flush=True)
        run_saledge("export", run / "best.safetensors", "-o", model)
    return model


def describe_cost(path: Path) -> str:
    model, info = load_model(path)
    side = info.default_size
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, side, side, 3, dtype=torch.uint8), torch.zeros(1, 2, side, side))
    millions = sum(p.numel() for p in model.parameters()) / 1e6
    return f"{millions:.2f} M parameters, {counter.get_total_flops() / 2e6:.1f} M multiply-adds"


def create_blob_pair(blob: NDArray[np.uint8], sample: Sample) -> Pair:
    mask = read_mask(sample.mask)
    return enlarge(blob, *mask.shape), mask


def select_best_blob(blobs: Sequence[Scores], metric: str) -> Scores:
    """Picking for each metric, on the test set itself, can only favour the baseline."""
    return (min if metric == "mae" else max)(blobs, key=lambda blob: blob.summary()[metric])


def list_accuracy_rows(arms: dict[str, Scores], blobs: Sequence[Scores]) -> Iterator[Row]:
    """Each arm and the best centre blob, with the first arm's paired difference from it."""
    columns = {name: dict.fromkeys(COLUMNS, scores) for name, scores in arms.items()}
    columns["centre blob"] = {metric: select_best_blob(blobs, metric) for metric in COLUMNS}
    first = next(iter(arms.values()))
    for name, scores in columns.items():
        row = {"Model": name}
        for metric, heading in COLUMNS.items():
            row[heading] = round_value(scores[metric].summary()[metric], 3)
            if metric in PAIRED and scores[metric] is not first:
                differences = first.each(metric) - scores[metric].each(metric)
                row[f"First model's change in {heading}"] = summarise_differences(differences, 3)
        yield row


def score_scene(detector: saledge.Detector, scene: Scene) -> tuple[float, float]:
    """S-measure, and the map's mean on the near object."""
    mask = read_mask(scene.sample.mask)
    saliency = enlarge(detector(scene.sample.image, depth=scene.depth).map, *mask.shape)
    on_near = saliency[sample_nearest(scene.near, *mask.shape)].mean() / 255
    return compute_s_measure(saliency, mask), on_near


def list_near_object_rows(
    detectors: dict[str, saledge.Detector], scenes: Sequence[Scene]
) -> Iterator[Row]:
    for origin, transform in (("found", find_near_object), ("added", add_near_object)):
        if chosen := [scene for scene in map(transform, scenes) if scene.near.any()]:
            hybrid, depth_only = (
                np.transpose([score_scene(detector, scene) for scene in chosen])
                for detector in detectors.values()
            )
            yield {
                "Near object": origin,
                "Scenes": len(chosen),
                "`hanet`'s gain in S": summarise_differences(hybrid[0] - depth_only[0], 3),
                "Map on the object: `hanet`": round_value(hybrid[1].mean(), 2),
                "`hanet-depth`": round_value(depth_only[1].mean(), 2),
            }


def parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__, model=None)
    directories: dict[str, Any] = {"type": Path, "nargs": "+", "default": []}
    parser.add_argument("paper", choices=ARMS)
    parser.add_argument("--data", type=Path, required=True, help="to train and validate on")
    parser.add_argument("--extra", **directories, help="further sets to train on")
    parser.add_argument("--test", **directories, action="append", help="sets to pool and score")
    parser.add_argument("--near-is-dark", **directories, help="test sets whose 8-bit depth is so")
    parser.add_argument("--epochs", type=int, help="instead of the recipe's, with no ablation")
    parser.add_argument("--out", "-o", type=Path, required=True)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    paper, out = arguments.paper, arguments.out / arguments.paper
    sets = [
        write_resized_dataset(directory, out / "sets" / f"{index}-{directory.name}")
        for index, directory in enumerate([arguments.data, *arguments.extra])
    ]
    detectors = {}
    for arm in [paper] if arguments.epochs else ARMS[paper]:
        model = train_arm(paper, arm, arguments.epochs, sets, out)
        print(f"{arm}: {describe_cost(model)}", flush=True)
        detectors[arm] = saledge.load(model, backend="cpu", threads=1)
    blobs = [
        partial(create_blob_pair, blob)
        for directory in sets
        for blob in fit_centre_blobs(directory)
    ]
    accuracy_rows, near_object_rows = [], []
    for directories in arguments.test:
        is_dark = {
            s: root in arguments.near_is_dark for root in directories for s in find_samples(root)
        }
        samples, labels = list(is_dark), {"Dataset": ", ".join(root.name for root in directories)}
        arms = {arm: score_detector(detector, samples) for arm, detector in detectors.items()}
        rows = list_accuracy_rows(arms, [score_samples(blob, samples) for blob in blobs])
        accuracy_rows += [labels | row for row in rows]
        if paper == "hanet" and not arguments.epochs:
            rows = list_near_object_rows(detectors, [read_scene(*x) for x in is_dark.items()])
            near_object_rows += [labels | row for row in rows]
    table = "papers_accuracy" if arguments.epochs else "papers_ablations"
    report_rows(table, paper, accuracy_rows, arguments.save)
    if near_object_rows:
        report_rows("papers_near_objects", paper, near_object_rows, arguments.save)


if __name__ == "__main__":
    main()
