"""A complete back end in one module: it runs the unmodified model file on ONNX Runtime."""

import numpy as np

from saledge.backends.protocol import Backend, HostPrediction
from saledge.backends.registry import BackendSpec
from saledge.core.onnx_session import create_session
from saledge.media.depth import prepare_depth
from saledge.media.frame import prepare_image

TOY_SPEC = BackendSpec("tests.backends.toy_backend:ToyBackend", ("fp32",))
"""The registry entry, which the tests add to `BACKENDS`."""


class ToyBackend(Backend):
    name = "toy"

    def __init__(self, model, size, options):
        self.precision, self._size = options.precision, size
        self._needs_depth = model.info.needs_depth
        self._session = create_session(model.data, size=size)

    def run(self, frames):
        return [self._predict_frame(frame) for frame in frames]

    def _predict_frame(self, frame):
        inputs = {"image": prepare_image(frame, self._size)[None]}
        if self._needs_depth:
            inputs["depth"] = prepare_depth(frame.depth, self._size)[None]
        probabilities = self._session.run(["saliency"], inputs)[0][0, 0]
        coarse_map = np.rint(probabilities * 255).astype(np.uint8)
        return HostPrediction(coarse_map, frame.height, frame.width)
