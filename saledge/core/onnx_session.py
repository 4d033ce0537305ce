"""The one ONNX Runtime session builder."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import onnxruntime
from numpy.typing import NDArray

from saledge.core.model_info import DIMENSIONS

if TYPE_CHECKING:
    from onnx import ModelProto

Feeds = Mapping[str, NDArray[Any]]
"""A graph's inputs for one frame, by name."""

_FATAL_SEVERITY = 4


def create_session(
    model: "ModelProto | bytes", thread_count: int = 1, size: int | None = None
) -> onnxruntime.InferenceSession:
    """A CPU session. With `size`, its symbolic shapes are fixed at one frame of (size, size)."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Errors reach the caller as exceptions. The warnings would include one for each `sides.*`
    # initializer, which only training reads.
    options.log_severity_level = _FATAL_SEVERITY
    if size is not None:
        for name, length in zip(DIMENSIONS, (1, size, size), strict=True):
            options.add_free_dimension_override_by_name(name, length)
    # Workers that spin between frames would take cores from the resizes and the application.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise it quantizes the weights of a float layer that lies between two INT8 ones.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
