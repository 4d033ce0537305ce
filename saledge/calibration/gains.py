"""Selection of the per-channel gains that `compiler/int8/equalise.py` applies."""

from collections.abc import Mapping

import numpy as np

from saledge.compiler.int8.equalise import HARD_SWISH_KNEE, find_channel_groups
from saledge.compiler.int8.network import Floats, Network

MAX_GAIN = 32.0
"""A channel that is near zero on the calibration samples can be larger on other inputs."""
DENSE_GAIN_EXPONENT = 0.5
"""Input gains reduce the precision of a dense layer's weights, so they are applied partially."""


def choose_gains(network: Network, peaks: Mapping[str, Floats]) -> dict[str, Floats]:
    """Gains (C,) by the first tensor of each group, from each tensor's largest magnitudes (C,)."""
    gains = {}
    for group in find_channel_groups(network):
        stored = [name for name in group if not _is_relu_input(network, name)]
        spans = [_get_channel_spans(network, name, peaks[name]) for name in stored]
        fraction = np.max([span / np.maximum(span.max(), 1e-12) for span in spans], axis=0)
        is_dense = any(layer.input in group and not layer.is_depthwise for layer in network.layers)
        gain = np.maximum(fraction, 1e-12) ** -(DENSE_GAIN_EXPONENT if is_dense else 1.0)
        gains[group[0]] = np.minimum(gain, MAX_GAIN).astype(np.float32)
    return gains


def _is_relu_input(network: Network, tensor: str) -> bool:
    consumer = network.get_single_consumer(tensor)
    return consumer is not None and consumer.op_type == "Relu"


def _get_channel_spans(network: Network, tensor: str, peaks: Floats) -> Floats:
    """The CPU graph stores a hard-swish's input with the same gains, and that extends to -3."""
    layer = network.layers_by_output.get(tensor)
    is_hard_swish = layer and layer.activation == "HardSwish"
    return np.maximum(peaks, HARD_SWISH_KNEE) if is_hard_swish else peaks
