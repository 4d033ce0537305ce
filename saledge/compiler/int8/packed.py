"""The tensor layout of ONNX Runtime's integer kernels, and a builder of graphs that use it.

Packed features are uint8 (N, H, W, C'). C' pads the channels to the fast kernels' multiple: a
depthwise convolution of 120 channels takes three times as long as one of 128. The padding's values
are unspecified, and every weight that multiplies them is zero.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from saledge.compiler.graph import Constants
from saledge.compiler.int8.network import Floats
from saledge.compiler.int8.quantization import QuantizationParameters, quantize_weight
from saledge.core.onnx_session import create_session

DOMAIN = "com.microsoft"
OPSET = helper.make_opsetid(DOMAIN, 1)
INTEGER_MATMUL = "MatMulIntegerToFloat"
MATRIX_LIMIT = 64
"""The largest weight of a linear layer. 2 x 255 x 64 fits in 16 bits, so int8 weights are exact on
x86 without VNNI too, where they take a quarter less time than uint8 weights."""


class PackedTensor(NamedTuple):
    name: str
    qparams: QuantizationParameters
    channels: int
    """Without the padding."""
    padded_channels: int
    """The channel count with the padding."""


def pad_channel_count(channels: int, multiple: int = 16) -> int:
    """A single channel is not padded, so that it broadcasts."""
    return 1 if channels == 1 else -(-channels // multiple) * multiple


class PackedGraphBuilder:
    """Collects nodes and constants. Each method returns the output of the nodes that it adds."""

    def __init__(self, constants: Constants, unsigned_weights: bool) -> None:
        self.nodes: list[NodeProto] = []
        self.constants = dict(constants)
        self.unsigned_weights = unsigned_weights

    def add_constant(self, value: Any, dtype: Any) -> str:
        name = f"int8.constant{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_node(
        self, kind: str, inputs: Sequence[str], output: str = "", **attributes: Any
    ) -> str:
        output = output or f"int8.{kind}{len(self.nodes)}"
        domain = DOMAIN if kind.startswith("QLinear") or kind == INTEGER_MATMUL else ""
        self.nodes.append(
            helper.make_node(kind, inputs, [output], output, domain=domain, **attributes)
        )
        return output

    def add_qparams(self, qparams: QuantizationParameters) -> list[str]:
        return [
            self.add_constant(qparams.scale, np.float32),
            self.add_constant(qparams.zero_point, np.uint8),
        ]

    def add_operand(self, x: PackedTensor) -> list[str]:
        return [x.name, *self.add_qparams(x.qparams)]

    def add_operator(
        self,
        kind: str,
        operands: Sequence[PackedTensor],
        qparams: QuantizationParameters,
        **attributes: Any,
    ) -> PackedTensor:
        """Add an operator whose inputs are its operands, then its output's quantization."""
        inputs = [name for x in operands for name in self.add_operand(x)]
        name = self.add_node(kind, [*inputs, *self.add_qparams(qparams)], **attributes)
        return max(operands, key=lambda x: x.channels)._replace(name=name, qparams=qparams)

    def scale_channels(
        self, x: PackedTensor, gate: PackedTensor, qparams: QuantizationParameters
    ) -> PackedTensor:
        """`x` times a (1, 1, 1, C') gate, as a convolution: a broadcast product uses one thread."""
        weight = gate._replace(name=self._add_reshape(gate.name, (-1, 1, 1, 1)))
        return self.add_operator(
            "QLinearConv", [x, weight], qparams, group=x.padded_channels, channels_last=1
        )

    def pack(
        self, tensor: str, shape: Sequence[int], qparams: QuantizationParameters, multiple: int
    ) -> PackedTensor:
        """From float of this (N, C, H, W) shape, with the channels padded to a multiple."""
        batch, channels, height, width = shape
        if extra := pad_channel_count(channels, multiple) - channels:
            name = self.add_node("QuantizeLinear", [tensor, *self.add_qparams(qparams)])
            zeros = self.add_constant(np.zeros((batch, extra, height, width)), np.uint8)
            name = self._transpose_matrices(
                self.add_node("Concat", [name, zeros], axis=1), (batch, -1, height * width)
            )
        else:
            # ONNX Runtime folds this transpose into the reordering that ends a float convolution.
            name = self.add_node("Transpose", [tensor], perm=[0, 2, 3, 1])
            name = self.add_node(
                "QuantizeLinear", [self._add_reshape(name, (-1,)), *self.add_qparams(qparams)]
            )
        return PackedTensor(
            self._add_reshape(name, (batch, height, width, -1)), qparams, channels, channels + extra
        )

    def unpack(self, x: PackedTensor, shape: Sequence[int], output: str) -> None:
        """To float of this (N, C, H, W) shape."""
        batch, channels, height, width = shape
        name = self._transpose_matrices(x.name, (batch, height * width, -1))
        name = self._add_reshape(name, (batch, -1, height, width))
        if x.padded_channels > channels:
            bounds = [self.add_constant([value], np.int64) for value in (0, channels, 1)]
            name = self.add_node("Slice", [name, *bounds])
        self.add_node("DequantizeLinear", [name, *self.add_qparams(x.qparams)], output)

    def _transpose_matrices(self, name: str, matrices: Sequence[int]) -> str:
        return self.add_node("Transpose", [self._add_reshape(name, matrices)], perm=[0, 2, 1])

    def _add_reshape(self, name: str, shape: Sequence[int]) -> str:
        """It also stops ONNX Runtime from moving a transpose to where it is slower."""
        return self.add_node("Reshape", [name, self.add_constant(shape, np.int64)])

    def add_conv(
        self,
        x: PackedTensor,
        weight: Floats,
        bias: Floats,
        qparams: QuantizationParameters,
        **attributes: Any,
    ) -> PackedTensor:
        """A dense or depthwise convolution, whose output saturates at the limits of `qparams`."""
        # The bias is an int32 count of products, which a near-zero filter would overflow.
        min_scales = (np.abs(bias) / (x.qparams.scale * 2**30)).astype(np.float32)
        values, scales = quantize_weight(weight, min_scales)
        int32_bias = np.rint(bias / (scales * x.qparams.scale))
        extra = pad_channel_count(len(weight)) - len(weight)
        is_depthwise = attributes.get("group", 1) > 1
        extra_inputs = 0 if is_depthwise else x.padded_channels - x.channels
        values = np.pad(values, ((0, extra), (0, extra_inputs), (0, 0), (0, 0)))
        attributes |= {"group": len(values) if is_depthwise else 1, "channels_last": 1}
        dtype, zero_point = (np.uint8, 128) if self.unsigned_weights else (np.int8, 0)
        inputs = [
            *self.add_operand(x),
            self.add_constant(values.astype(np.int16) + zero_point, dtype),
            self.add_constant(np.pad(scales, (0, extra), mode="edge"), np.float32),
            self.add_constant(zero_point, dtype),
            *self.add_qparams(qparams),
            self.add_constant(np.pad(int32_bias, (0, extra)), np.int32),
        ]
        return PackedTensor(
            self.add_node("QLinearConv", inputs, **attributes), qparams, len(weight), len(values)
        )

    def multiply_matrix(
        self,
        tensor: str,
        qparams: QuantizationParameters,
        weight: Floats,
        bias: Floats,
        output: str,
    ) -> None:
        """A linear layer from float (..., in), quantized internally, to float (..., out)."""
        scale, zero_point = self.add_qparams(qparams)
        values, scales = quantize_weight(weight, limit=MATRIX_LIMIT)
        inputs = [
            self.add_node("QuantizeLinear", [tensor, scale, zero_point]),
            self.add_constant(values.T, np.int8),
            scale,
            self.add_constant(scales, np.float32),
            zero_point,
            self.add_constant(0, np.int8),
            self.add_constant(bias, np.float32),
        ]
        self.add_node(INTEGER_MATMUL, inputs, output)


@functools.cache
def detect_int16_saturation() -> bool:
    """Whether this CPU sums pairs of uint8 x int8 products in 16 bits, as x86 without VNNI does.

    That saturates without an error. With uint8 weights the sum is exact there, though slower.
    """
    graph = PackedGraphBuilder({}, unsigned_weights=False)
    ones = np.ones((16, 16, 1, 1), np.float32)
    x = PackedTensor("x", QuantizationParameters(1, 0), 16, 16)
    y = graph.add_conv(x, ones, np.zeros(16, np.float32), QuantizationParameters(32, 0))
    inputs, outputs = [
        [helper.make_tensor_value_info(end.name, TensorProto.UINT8, (1, 8, 8, 16))]
        for end in (x, y)
    ]
    constants = [numpy_helper.from_array(value, name) for name, value in graph.constants.items()]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "probe", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 19), OPSET],
        ir_version=9,
    )
    session = create_session(model)
    output = session.run(None, {"x": np.full((1, 8, 8, 16), 255, np.uint8)})[0]
    return bool(output.min() < 120)  # 16 x 255 / 32 when exact, and half of that when not.
