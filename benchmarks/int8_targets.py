"""INT8 against FP32: accuracy, CPU latency, and the cost of calibration.

python -m benchmarks.int8_targets accuracy ECSSD DUTS-TE [--model M]
python -m benchmarks.int8_targets speed
python -m benchmarks.int8_targets calibration DUTS-TR [--frames 256]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

import saledge
from benchmarks.result_files import (
    create_parser,
    get_model_name,
    report_rows,
    round_value,
)
from benchmarks.timing import measure_process
from saledge.backends.cpu import get_default_thread_count
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.graph import (
    build_static_graph,
    get_constants,
    get_tensor_infos,
    rebuild_graph,
)
from saledge.compiler.int8.graphs import build_cpu_graph
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.table import load_range_table
from saledge.core.model_file import ModelFile, open_model
from saledge.core.model_info import CUES, DEPTH, IMAGE
from saledge.core.onnx_session import create_session
from saledge.evaluation.metrics import LevelHistogram
from saledge.evaluation.scoring import find_model_samples
from saledge.media.datasets import Sample, read_sample, select_evenly
from saledge.media.depth import prepare_depth
from saledge.media.frame import Frame, prepare_image
from saledge.media.resize import enlarge
from saledge.runtime.probe import create_probe_frame

Variants = Callable[[Frame], dict[str, np.ndarray]]


def insert_fp16_rounding(fp16_graph: ModelProto) -> ModelProto:
    """Round each tensor to FP16 between nodes. ONNX Runtime would otherwise stay in FP32."""
    infos, constants = get_tensor_infos(fp16_graph), get_constants(fp16_graph)
    halves = {n for n in infos if infos[n].type.tensor_type.elem_type == TensorProto.FLOAT16}
    wide = {n: v.astype(np.float32) if v.dtype == np.float16 else v for n, v in constants.items()}

    def cast_to_fp32(name: str) -> NodeProto:
        return helper.make_node("Cast", [name], [f"{name}.wide"], to=TensorProto.FLOAT)

    nodes = [cast_to_fp32(tensor.name) for tensor in fp16_graph.graph.input]
    for original in fp16_graph.graph.node:
        node = NodeProto()
        node.CopyFrom(original)
        node.input[:] = [f"{name}.wide" if name in halves else name for name in node.input]
        node.output[:] = [f"{name}.exact" if name in halves else name for name in node.output]
        nodes.append(node)
        for name in (name for name in original.output if name in halves):
            narrowed = helper.make_node("Cast", [f"{name}.exact"], [name], to=TensorProto.FLOAT16)
            nodes += [narrowed, cast_to_fp32(name)]
    return rebuild_graph(fp16_graph, nodes, wide, infos=[])


def load_variants(model: ModelFile, size: int, calibration: Path | None) -> Variants:
    """A function from a frame to each variant's float (size, size) probabilities."""
    static_graph = build_static_graph(model.graph, size)
    outputs = [*static_graph.graph.output, get_tensor_infos(static_graph)[CUES]]
    fp32 = create_session(
        rebuild_graph(
            static_graph, static_graph.graph.node, get_constants(static_graph), outputs=outputs
        )
    )
    cpu = create_session(build_cpu_graph(model.graph, size, calibration))
    fp16 = create_session(insert_fp16_rounding(engine_graph(model.graph, size, "fp16")))
    tensorrt = create_session(engine_graph(model.graph, size, "int8", calibration))

    def predict_variants(frame: Frame) -> dict[str, np.ndarray]:
        depth = {DEPTH: prepare_depth(frame.depth, size)[None]} if model.info.needs_depth else {}
        feeds = {IMAGE: prepare_image(frame, size)[None], **depth}
        exact, cues = fp32.run(None, feeds)
        halves = {name: x.astype(np.float16) for name, x in {CUES: cues, **depth}.items()}
        maps = {
            "FP32": exact,
            "FP16": fp16.run(None, halves)[0],
            "INT8, CPU form": cpu.run(None, feeds)[0],
            "INT8, TensorRT's graph": tensorrt.run(None, halves)[0],
        }
        return {name: x[0, 0].astype(np.float32) for name, x in maps.items()}

    return predict_variants


def measure_accuracy(arguments: argparse.Namespace) -> None:
    model, name = open_model(arguments.model), get_model_name(arguments.model)
    size = model.info.pick_size(arguments.size)
    table = load_range_table(model.graph, size, arguments.calibration)
    network = Network(build_static_graph(model.graph, size))
    int8_percent = round_value(100 * network.compute_int8_fraction(table.float_layers), 1)
    variants = load_variants(model, size, arguments.calibration)
    uniform_maps = predict_uniform_frames(variants)

    def score_sample(sample: Sample) -> list[tuple[float, float]]:
        frame, mask = read_sample(sample)
        maps = (cv2.convertScaleAbs(x, alpha=255) for x in variants(frame).values())
        histograms = (LevelHistogram(enlarge(coarse, *mask.shape), mask) for coarse in maps)
        return [(each.compute_s_measure(), each.compute_mae()) for each in histograms]

    for dataset in arguments.datasets:
        samples = select_evenly(find_model_samples(model.info, dataset), arguments.limit)
        with ThreadPoolExecutor(get_default_thread_count()) as workers:
            scores = np.array(list(workers.map(score_sample, samples))).transpose(1, 2, 0)
        rows = [
            {
                "Model": name,
                "Dataset": dataset.name,
                "Graph": graph,
                "Multiply-adds in INT8, %": int8_percent if "INT8" in graph else None,
                "S lost": round_value(-s_change.mean(), 4),
                "Standard error": round_value(s_change.std() / len(samples) ** 0.5, 4),
                "MAE gained": round_value(mae_change.mean(), 4),
            }
            for graph, (s_change, mae_change) in zip(uniform_maps, scores - scores[0], strict=True)
        ]
        report_rows("int8_accuracy", f"{name} {dataset.name}", rows[1:], arguments.save)
    maps = np.stack(list(uniform_maps.values()))
    is_finite = bool(np.isfinite(maps).all())
    row = {"Model": name, "Every graph is finite": "yes" if is_finite else "no"}
    row["Highest probability"] = round_value(maps.max(), 3) if is_finite else None
    report_rows("int8_uniform_frames", name, [row], arguments.save)


def predict_uniform_frames(variants: Variants) -> dict[str, np.ndarray]:
    """Each variant's maps of the eight corners of the colour cube."""
    depth = np.zeros((64, 64), np.uint16)
    frames = [np.full((64, 64, 3), corner, np.uint8) * 255 for corner in np.ndindex(2, 2, 2)]
    maps = [variants(Frame(pixels, depth=depth)) for pixels in frames]
    return {name: np.stack([each[name] for each in maps]) for name in maps[0]}


def measure_speed(arguments: argparse.Namespace) -> None:
    """The network's median time, over interleaved rounds that cancel clock drift."""
    model, name = open_model(arguments.model), get_model_name(arguments.model)
    table = load_range_table(
        model.graph, model.info.pick_size(arguments.size), arguments.calibration
    )
    frame, rows = create_probe_frame(), []
    for threads in sorted({1, get_default_thread_count()}):
        for size in [arguments.size] if arguments.size else sorted(table.sizes):
            common: dict[str, Any] = {"backend": "cpu", "size": size, "threads": threads}
            int8 = {"precision": "int8", "calibration": arguments.calibration}
            pair = [saledge.load(arguments.model, **common, **more) for more in ({}, int8)]
            times = [[time_network(detector, frame) for detector in pair] for _ in range(6)]
            fp32_ms, int8_ms = np.median(times, axis=(0, 2))
            values = {"FP32, ms": fp32_ms, "INT8, ms": int8_ms, "Speed-up": fp32_ms / int8_ms}
            row = {"Model": name, "Threads": threads, "Size": size}
            rows.append(row | {key: round_value(value, 2) for key, value in values.items()})
    report_rows("int8_speed", name, rows, arguments.save)


def time_network(detector: saledge.Detector, frame: Frame) -> list[float]:
    """Milliseconds of 12 calls, after 4 warm-up calls."""
    return [detector.runner.time_stages([frame])["network"] for _ in range(16)][4:]


def measure_calibration(arguments: argparse.Namespace) -> None:
    name, size = (
        get_model_name(arguments.model),
        open_model(arguments.model).info.pick_size(arguments.size),
    )
    for dataset in arguments.datasets:
        rows = []
        for frames in arguments.frames:
            with tempfile.TemporaryDirectory() as directory:
                command = [sys.executable, "-m", "saledge", "calibrate", arguments.model, dataset]
                command += [
                    "-o",
                    f"{directory}/ranges.json",
                    f"--frames={frames}",
                    f"--size={size}",
                ]
                usage = measure_process(*command)
            row = {"Model": name, "Dataset": dataset.name, "Size": size, "Frames": frames}
            row |= {"Seconds": round(usage.seconds), "Peak MiB": round(usage.peak_mib)}
            rows.append(row | {"Exit status": usage.status or None})
        report_rows("int8_calibration", f"{name} {dataset.name} {size}", rows, arguments.save)


def main() -> None:
    parts = {
        "accuracy": measure_accuracy,
        "speed": measure_speed,
        "calibration": measure_calibration,
    }
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--size", type=int)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--limit", type=int, help="images from each dataset, for `accuracy`")
    parser.add_argument("--frames", type=int, nargs="+", default=[256, 2560])
    arguments = parser.parse_args()
    if arguments.part != "speed" and not arguments.datasets:
        parser.error(f"{arguments.part} requires at least one dataset")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
