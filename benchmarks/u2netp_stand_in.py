"""U2-NetP's layers (Qin et al., 2020) with random weights, for timing without its file.

Batch normalisation is folded already and the six side outputs are left out, so it is no slower
than the published file.
"""

from itertools import count

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIDE = 320
OUTER, INNER = 64, 16
POOLINGS = (5, 4, 3, 2, 0, 0)
"""Within each stage's block: RSU-7, 6, 5 and 4, then two RSU-4F, which dilate instead."""


class GraphBuilder:
    """A tensor is (name, channels)."""

    def __init__(self):
        self.nodes, self.constants = [], []
        self.names = map("t{}".format, count())
        self.random = np.random.default_rng(0)

    def add_constant(self, values):
        self.constants.append(numpy_helper.from_array(np.float32(values), next(self.names)))
        return self.constants[-1].name

    def add_node(self, op, inputs, channels, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [next(self.names)], **attributes))
        return self.nodes[-1].output[0], channels

    def add_conv(self, x, channels, dilation=1, kernel=3, activation="Relu"):
        shape = (channels, x[1], kernel, kernel)
        weights = self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        inputs = [x[0], self.add_constant(weights), self.add_constant(np.zeros(channels))]
        pads = [dilation * (kernel // 2)] * 4
        x = self.add_node("Conv", inputs, channels, dilations=[dilation] * 2, pads=pads)
        return self.add_node(activation, [x[0]], channels) if activation else x

    def add_max_pool(self, x):
        return self.add_node("MaxPool", [x[0]], x[1], kernel_shape=[2, 2], strides=[2, 2])

    def add_resize(self, x, factor=2):
        return self.add_node(
            "Resize", [x[0], "", self.add_constant([1, 1, factor, factor])], x[1], mode="linear"
        )

    def add_concat(self, *tensors):
        names, channels = zip(*tensors, strict=True)
        return self.add_node("Concat", names, sum(channels), axis=1)

    def add_pooled_u_block(self, x, poolings, channels):
        skip = self.add_conv(x, INNER)
        if poolings:
            below = self.add_resize(
                self.add_pooled_u_block(self.add_max_pool(skip), poolings - 1, INNER)
            )
        else:
            below = self.add_conv(skip, INNER, dilation=2)
        return self.add_conv(self.add_concat(below, skip), channels)

    def add_dilated_u_block(self, x, dilation, channels):
        skip = self.add_conv(x, INNER, dilation)
        if dilation == 8:
            return skip
        below = self.add_dilated_u_block(skip, 2 * dilation, INNER)
        return self.add_conv(self.add_concat(below, skip), channels, dilation)

    def add_residual_u_block(self, x, poolings):
        x = self.add_conv(x, OUTER)
        u = (
            self.add_pooled_u_block(x, poolings, OUTER)
            if poolings
            else self.add_dilated_u_block(x, 1, OUTER)
        )
        return self.add_node("Add", [x[0], u[0]], OUTER)

    def add_stages(self, x, poolings):
        """The decoder's features from this stage inwards."""
        encoded = self.add_residual_u_block(x, poolings[0])
        if len(poolings) == 1:
            return [encoded]
        inner = self.add_stages(self.add_max_pool(encoded), poolings[1:])
        return [
            self.add_residual_u_block(
                self.add_concat(self.add_resize(inner[0]), encoded), poolings[0]
            ),
            *inner,
        ]


def build_u2netp_stand_in():
    graph = GraphBuilder()
    sides = [
        graph.add_conv(x, 1, activation=None) for x in graph.add_stages(("image", 3), POOLINGS)
    ]
    sides = [graph.add_resize(x, 2**level) if level else x for level, x in enumerate(sides)]
    fused, _ = graph.add_conv(graph.add_concat(*sides), 1, kernel=1, activation="Sigmoid")
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, channels, SIDE, SIDE])]
        for name, channels in (("image", 3), (fused, 1))
    ]
    return helper.make_model(
        helper.make_graph(graph.nodes, "u2netp", *ends, graph.constants),
        opset_imports=[helper.make_opsetid("", 13)],
        ir_version=8,
    )
