"""Small ONNX graphs for the compiler's tests, and a way to run any graph."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser


def parse_graph(text, **constants):
    """A model from ONNX's text syntax, with these initializers."""
    model = parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + text)
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def run_graph(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    inputs = {tensor.name: feeds[tensor.name] for tensor in model.graph.input}
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
