"""An RGB-D model of three layers for every back end, made without PyTorch or an export."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from saledge.calibration.ranges import collect_extrema
from saledge.compiler.graph import build_static_graph
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.table import RangeTable, compute_model_hash, write_ranges
from saledge.core.cues import CUE_MEAN, CUE_STD
from saledge.core.model_info import ModelInfo
from saledge.media.depth import prepare_depth
from saledge.media.frame import prepare_image
from saledge.runtime.probe import create_probe_frame

# Its S, V and L planes are not the real ones, and have no weight.
GRAPH = """
<ir_version: 9, opset_import: ["" : 19]>
tiny (uint8[batch, height, width, 3] image, float[batch, 2, height, width] depth)
    => (float[batch, 1, height, width] saliency)
{
    pixels = Cast<to = 1>(image)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    twice = Concat<axis = 1>(planes, planes)
    scaled = Mul(twice, scale)
    cues = Add(scaled, shift)
    from_colour = Conv(cues, seeing)
    from_depth = Conv(depth, ranging)
    both = Add(from_colour, from_depth)
    features = Relu(both)
    logits = Conv(features, head)
    saliency = Sigmoid(logits)
}
"""
LAYERS = {"seeing": (6, 8), "ranging": (2, 8), "head": (8, 1)}


def write_model(path, size):
    model, rng = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    mean, std = (np.reshape(values, (1, 6, 1, 1)) for values in (CUE_MEAN, CUE_STD))
    values = {"scale": 1 / (255 * std), "shift": -mean / std}
    for name, (inputs, outputs) in LAYERS.items():
        values[f"{name}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs, 1, 1))
        values[f"{name}.bias"] = rng.normal(0, 0.2, outputs)
    values["seeing.weight"][:, 3:] = 0
    values["ranging.weight"] *= 4
    for name, value in values.items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    for node in model.graph.node:
        if node.op_type == "Conv":
            node.input[1:] = [f"{node.input[1]}.{part}" for part in ("weight", "bias")]
    info = ModelInfo("tiny-rgbd", {}, ("image", "depth"), (size,), size)
    helper.set_model_props(model, info.to_metadata())
    onnx.save(model, path)
    return path


def write_table(path, model_path, size):
    model, frame = onnx.load(model_path), create_probe_frame()
    feed = {"image": prepare_image(frame, size), "depth": prepare_depth(frame.depth, size)}
    seen = collect_extrema(
        Network(build_static_graph(model, size)), [{name: x[None] for name, x in feed.items()}]
    )
    ranges = {name: (float(x.low.min()), float(x.high.max())) for name, x in seen.items()}
    write_ranges(RangeTable(compute_model_hash(model), (size,), "minmax", (), ranges, {}), path)
    return path


def register_module(monkeypatch):
    """Give the `cuda` back end the same layers in PyTorch."""
    from dataclasses import make_dataclass

    from torch import nn

    from saledge.models.base import SaliencyModel
    from saledge.models.registry import ARCHITECTURES

    class TinyRgbd(SaliencyModel):
        config_type, needs_depth = make_dataclass("Config", []), True

        def __init__(self, config):
            super().__init__(config)
            for name, channels in LAYERS.items():
                self.add_module(name, nn.Conv2d(*channels, 1))

        def logits(self, cues, depth=None):
            return [self.head((self.seeing(cues) + self.ranging(depth)).relu())]

    monkeypatch.setitem(ARCHITECTURES, "tiny-rgbd", TinyRgbd)
