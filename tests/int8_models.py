"""A tiny model with every pattern that INT8 treats specially, and samples for it."""

import cv2
import numpy as np
import onnx
from onnx import helper, numpy_helper

from saledge.core.model_info import ModelInfo

SIZE = 32
GRAPH = """
<ir_version: 9, opset_import: ["" : 19]>
tiny (uint8[batch, height, width, 3] image {depth_input})
    => (float[batch, 1, height, width] saliency)
<float scale = {{0.0157}}, float shift = {{-2}},
 float[4] twice = {{1, 1, 2, 2}}, int64[2] axes = {{2, 3}}>
{{
    pixels = Cast<to = 1>(image)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    scaled = Mul(planes, scale)
    cues = Add(scaled, shift)
    both = {seen}
    seen = LeakyRelu<alpha = 0.9>(both)
    stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(seen, stem_w, stem_b)
    swished = HardSwish(stem)
    depthwise = Conv<pads = [1, 1, 1, 1], group = 12>(swished, depthwise_w, depthwise_b)
    features = Relu(depthwise)
    pooled = ReduceMean(features, axes)
    squeeze = Conv(pooled, squeeze_w, squeeze_b)
    squeezed = Relu(squeeze)
    excite = Conv(squeezed, excite_w, excite_b)
    gate = HardSigmoid<alpha = 0.16666667>(excite)
    gated = Mul(features, gate)
    project = Conv(gated, project_w, project_b)
    sum = Add(project, swished)
    merged = Relu(sum)
    near = Conv(merged, near_w, near_b)
    leaked = LeakyRelu<alpha = 0.2>(near)
    far = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(merged, far_w, far_b)
    joined = Concat<axis = 1>(leaked, far)
    strip = Conv<pads = [0, 2, 0, 2]>(joined, strip_w, strip_b)
    where = Sigmoid(strip)
    attended = Mul(joined, where)
    large = Resize<mode = "linear">(attended, , twice)
    logits = Conv(large, head_w, head_b)
    saliency = Sigmoid(logits)
}}
"""
SHAPES = {
    "depthwise": (12, 1, 3, 3),
    "squeeze": (6, 12, 1, 1),
    "excite": (12, 6, 1, 1),
    "project": (12, 12, 1, 1),
    "near": (16, 12, 1, 1),
    "far": (16, 12, 3, 3),
    "strip": (1, 32, 1, 5),
    "head": (1, 32, 1, 1),
}


def build_tiny_model(seed=0, depth=False, channel_gain=1):
    """One channel of `features` is `channel_gain` times the others; the float output is equal."""
    model = onnx.parser.parse_model(
        GRAPH.format(
            depth_input=", float[batch, 2, height, width] depth" if depth else "",
            seen="Concat<axis = 1>(cues, depth)" if depth else "Identity(cues)",
        )
    )
    rng, values = np.random.default_rng(seed), {}
    for name, shape in ({"stem": (12, 5 if depth else 3, 3, 3)} | SHAPES).items():
        values[f"{name}.weight"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        values[f"{name}.bias"] = rng.normal(0, 0.2, shape[0])
    values["depthwise.weight"][0] *= channel_gain
    values["depthwise.bias"][0] *= channel_gain
    values["squeeze.weight"][:, 0] /= channel_gain
    values["project.weight"][:, 0] /= channel_gain
    for name, value in values.items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    for node in model.graph.node:
        if node.op_type == "Conv":
            node.input[1:] = [f"{node.input[1][:-2]}.{part}" for part in ("weight", "bias")]
    inputs = ("image", "depth") if depth else ("image",)
    helper.set_model_props(model, ModelInfo("tiny", {}, inputs, (SIZE, 64), SIZE).to_metadata())
    return model


def draw_scene(seed, side=48):
    """A disc on smooth colours: uint8 (side, side, 3), and its 0/255 mask."""
    rng = np.random.default_rng(seed)
    image = cv2.resize(rng.integers(0, 256, (4, 4, 3), np.uint8), (side, side))
    mask = np.zeros((side, side), np.uint8)
    cv2.circle(mask, rng.integers(side // 4, 3 * side // 4, 2).tolist(), side // 4, 255, -1)
    image[mask > 0] = rng.integers(0, 256, 3)
    return image, mask


def create_feeds(count, size=SIZE, first=0):
    return [{"image": draw_scene(first + seed, size)[0][None]} for seed in range(count)]


def write_samples(directory, count, masks=False, depths=False):
    """A directory of images, or a dataset if `masks` or `depths` is set."""
    for index in range(count):
        image, mask = draw_scene(index)
        files = {"images" if masks or depths else "": image}
        files |= {"masks": mask} if masks else {}
        files |= {"depths": 2000 - 3 * mask.astype(np.uint16)} if depths else {}
        for part, pixels in files.items():
            (directory / part).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(directory / part / f"{index:03}.png"), pixels)
    return directory
