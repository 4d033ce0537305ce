"""The accuracy loss of a choice of ranges and float layers, relative to the FP32 model."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from saledge.calibration.samples import CalibrationSample, SampleSplit
from saledge.compiler.graph import build_static_graph
from saledge.compiler.int8.equalise import equalise_channels
from saledge.compiler.int8.integer import convert_to_integer
from saledge.compiler.int8.network import Layer, Network
from saledge.compiler.int8.qdq import insert_qdq
from saledge.compiler.int8.quantization import Range
from saledge.core.onnx_session import create_session
from saledge.evaluation.metrics import compute_s_measure

Map = NDArray[np.uint8]
Ranges = Mapping[str, Range]

FORMS = {"cpu": convert_to_integer, "tensorrt": insert_qdq}
SENSITIVITY_FRAMES = 12


@dataclass(frozen=True)
class Loss:
    """One graph's loss on each held-out frame, (frames,)."""

    disagreements: NDArray[np.float64]
    """The mean absolute difference from the FP32 model's probabilities."""
    drops: NDArray[np.float64]
    """In S-measure where there are masks, and otherwise the disagreements again."""

    @property
    def drop(self) -> float:
        return float(self.drops.mean())

    @property
    def standard_error(self) -> float:
        return float(self.drops.std(ddof=1) / len(self.drops) ** 0.5)


@dataclass(frozen=True)
class Trial:
    """The loss of each form of the graph. The larger loss counts."""

    losses: dict[str, Loss]

    @property
    def drop(self) -> float:
        return max(loss.drop for loss in self.losses.values())

    @property
    def drop_upper_bound(self) -> float:
        """One standard error above `drop`, so that sampling noise does not end a search early."""
        return max(loss.drop + loss.standard_error for loss in self.losses.values())

    @property
    def disagreement(self) -> float:
        return max(float(loss.disagreements.mean()) for loss in self.losses.values())


class QuantizationEvaluator:
    """One equalised model at one size, with its FP32 reference maps on the held-out frames."""

    def __init__(
        self,
        model: ModelProto,
        gains: Mapping[str, Sequence[float]],
        size: int,
        split: SampleSplit,
        workers: Executor,
    ) -> None:
        self.size, self.split, self.workers = size, split, workers
        self.network = Network(equalise_channels(Network(build_static_graph(model, size)), gains))
        session = create_session(self.network.model)

        def save_reference_map(sample: CalibrationSample) -> None:
            np.save(self._get_reference_path(sample), self._predict_map(session, sample))

        self._sensitivity_samples = split.calibration[-SENSITIVITY_FRAMES:]
        list(workers.map(save_reference_map, [*split.held_out, *self._sensitivity_samples]))

    def evaluate_ranges(self, ranges: Ranges, float_layers: Collection[str]) -> Trial:
        graphs = {name: form(self.network, ranges, float_layers) for name, form in FORMS.items()}
        return Trial({name: self._measure_loss(graph) for name, graph in graphs.items()})

    def measure_sensitivities(self, ranges: Ranges) -> dict[str, float]:
        """The disagreement that each layer causes when it alone is INT8, in descending order."""
        names = [layer.name for layer in self.network.layers]

        def measure_layer(layer: Layer) -> float:
            # TensorRT's coarser input with the CPU's rounded output covers both forms at once.
            low, high = ranges[layer.input]
            symmetric = {**ranges, layer.input: (min(low, -high), max(-low, high))}
            session = create_session(
                convert_to_integer(self.network, symmetric, {*names} - {layer.name})
            )
            pairs = (
                (self._predict_map(session, sample), self.load_reference_map(sample))
                for sample in self._sensitivity_samples
            )
            return float(np.mean([_compute_disagreement(*pair) for pair in pairs]))

        measured = zip(names, self.workers.map(measure_layer, self.network.layers), strict=True)
        return dict(sorted(measured, key=lambda item: -item[1]))

    def predict_maps(
        self, ranges: Ranges, float_layers: Collection[str], samples: Sequence[CalibrationSample]
    ) -> dict[str, list[Map]]:
        """Each form's uint8 (size, size) maps of these frames."""
        maps = {}
        for name, form in FORMS.items():
            session = create_session(form(self.network, ranges, float_layers))
            maps[name] = [self._predict_map(session, sample) for sample in samples]
        return maps

    def load_reference_map(self, sample: CalibrationSample) -> Map:
        """The FP32 model's uint8 (size, size) map of a held-out frame."""
        return np.asarray(np.load(self._get_reference_path(sample)))

    def _get_reference_path(self, sample: CalibrationSample) -> Path:
        return sample.file.with_suffix(f".{self.size}.npy")

    def _predict_map(self, session: Any, sample: CalibrationSample) -> Map:
        probabilities = session.run(None, sample.load_feeds(self.size))[0][0, 0]
        return np.asarray(cv2.convertScaleAbs(probabilities, alpha=255))

    def _measure_loss(self, graph: ModelProto) -> Loss:
        session = create_session(graph)

        def compare_maps(sample: CalibrationSample) -> tuple[float, float]:
            quantized, reference = (
                self._predict_map(session, sample),
                self.load_reference_map(sample),
            )
            disagreement = _compute_disagreement(quantized, reference)
            if not self.split.has_masks:
                return disagreement, disagreement
            mask = sample.load_mask(self.size)
            return disagreement, compute_s_measure(reference, mask) - compute_s_measure(
                quantized, mask
            )

        return Loss(*np.array(list(self.workers.map(compare_maps, self.split.held_out))).T)


def _compute_disagreement(first: Map, second: Map) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / (255 * first.size)
