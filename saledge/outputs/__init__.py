"""Writing results to files: `write_outputs(detector, "clip.mp4", "blurred.mp4", "blur")`.

Importing this package loads neither NumPy, OpenCV nor PyAV.
"""

from saledge.outputs.api import write_outputs
from saledge.outputs.jobs import Job, Progress
from saledge.outputs.registry import OutputKind, RenderOptions, register_output_kind

__all__ = [
    "Job",
    "OutputKind",
    "Progress",
    "RenderOptions",
    "register_output_kind",
    "write_outputs",
]
