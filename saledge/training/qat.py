"""Quantization-aware fine-tuning: the weights adapt to a fixed range table.

The starting model is calibrated, training rounds each INT8 layer's input and weights as that table
says, and the same table is then bound to the new weights.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from saledge.calibration.recipe import MIN_FRAMES, CalibrationRecipe
from saledge.calibration.search import calibrate, evaluate_table
from saledge.compiler.graph import build_static_graph
from saledge.compiler.int8.equalise import get_gains_by_tensor
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.quantization import MIN_SCALE, compute_symmetric_scale
from saledge.compiler.int8.table import read_ranges, write_ranges
from saledge.core.errors import InputError
from saledge.core.model_file import open_model
from saledge.core.model_info import ModelInfo
from saledge.models.base import SaliencyModel
from saledge.models.export import export_model
from saledge.models.weights import load_model

START_MODEL, START_RANGES = "start.onnx", "start-ranges.json"
MODEL, RANGES = "model.onnx", "ranges.json"

ProgressCallback = Callable[[str], None]


class CalibrationSplit(NamedTuple):
    """Image paths: `training` gives the ranges, and `validation` their accuracy drop."""

    directory: Path
    training: set[Path]
    validation: set[Path]


class FakeQuantizedConv2d(nn.Conv2d):
    """A convolution that rounds as TensorRT's does, and has a straight-through gradient.

    The normalisation after it scales whole filters, which per-filter scales absorb.
    """

    gain: Tensor
    """(C, 1, 1): the table's gains on the input."""
    input_scale: float

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain[:, None] if self.groups > 1 else self.gain
        weight = self.weight / gain
        return self._conv_forward(
            *_round_operands(x * self.gain, weight, self.input_scale), self.bias
        )


class FakeQuantizedLinear(nn.Linear):
    """The same for a linear layer."""

    gain: Tensor
    """(C,): the table's gains on the input."""
    input_scale: float

    def forward(self, x: Tensor) -> Tensor:
        operands = _round_operands(x * self.gain, self.weight / self.gain, self.input_scale)
        return nn.functional.linear(*operands, self.bias)


FAKE_QUANTIZED_TYPES: dict[type, type] = {
    nn.Conv2d: FakeQuantizedConv2d,
    nn.Linear: FakeQuantizedLinear,
}


def _round_operands(x: Tensor, weight: Tensor, input_scale: float) -> tuple[Tensor, Tensor]:
    """`x` in units of `input_scale`, and `weight` (out, ...) rounded by filter, times that."""
    peaks = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    weight_scales = (peaks / 127).clamp(MIN_SCALE)
    return _round_straight_through((x / input_scale).clamp(-128, 127)), _round_straight_through(
        weight / weight_scales
    ) * (weight_scales * input_scale)


def _round_straight_through(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach()


def calibrate_initial_model(
    model: SaliencyModel,
    info: ModelInfo,
    recipe: CalibrationRecipe,
    data: CalibrationSplit,
    output_directory: Path,
    report_progress: ProgressCallback,
) -> None:
    """Write the starting model and its table into the run's directory. It may exceed max_drop."""
    if len(data.validation) < MIN_FRAMES:
        raise InputError(
            f"INT8's accuracy drop is measured on the validation images, and there are "
            f"{len(data.validation)}, not {MIN_FRAMES}: add images, or raise validation_share"
        )
    export_model(model, info, output_directory / START_MODEL)
    start = open_model(output_directory / START_MODEL)
    table = calibrate(
        start, data.directory, recipe, progress=report_progress, only=data.training
    ).result.table
    calibration_result = evaluate_table(start, table, data.directory, recipe, data.validation)
    write_ranges(calibration_result.table, output_directory / START_RANGES)
    report_progress(f"before fine-tuning: {calibration_result.format_summary()}")


def simulate_int8(model: SaliencyModel, exported: Path, ranges: Path) -> None:
    """Make the table's INT8 layers round. The model's `state_dict` stays as it is."""
    table = read_ranges(ranges)
    network = Network(build_static_graph(open_model(exported).graph, table.sizes[0]))
    gains = get_gains_by_tensor(network, table.gains)
    modules = dict(model.named_modules())
    for layer in network.layers:
        module: Any = modules.get(layer.name)
        if type(module) in FAKE_QUANTIZED_TYPES and layer.name not in table.float_layers:
            gain = torch.as_tensor(gains.get(layer.input, [1.0]))
            gain = gain.view(-1, *[1] * (module.weight.ndim - 2))
            module.register_buffer("gain", gain, persistent=False)
            module.input_scale = compute_symmetric_scale(table.ranges[layer.input])
            module.__class__ = FAKE_QUANTIZED_TYPES[type(module)]


def export_final_model(
    checkpoint: Path,
    recipe: CalibrationRecipe,
    data: CalibrationSplit,
    output_directory: Path,
    report_progress: ProgressCallback,
) -> None:
    """Export the fine-tuned model, and write its table beside it."""
    export_model(*load_model(checkpoint), output_directory / MODEL)
    model, table = (
        open_model(output_directory / MODEL),
        read_ranges(output_directory / START_RANGES),
    )
    calibration_result = evaluate_table(model, table, data.directory, recipe, data.validation)
    write_ranges(calibration_result.table, output_directory / RANGES)
    report_progress(f"wrote {output_directory / MODEL} and {output_directory / RANGES}")
    calibration_result.require_budget("Train for more epochs, or lower min_int8 under [quantize]")
    report_progress(f"after fine-tuning: {calibration_result.format_summary()}")
