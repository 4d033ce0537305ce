"""The `cuda` back end's network: the PyTorch module, folded, channels-last, in a CUDA graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from saledge.backends.gpu import torch_graph
from saledge.backends.gpu.arrays import DeviceArray
from saledge.backends.gpu.device import Gpu, get_first_line
from saledge.backends.gpu.network import BATCHES
from saledge.backends.gpu.torch_model import FusedModel
from saledge.core.errors import BackendError
from saledge.models.weights import load_model

DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


class TorchNetworks:
    """Every batch size shares one copy of the weights."""

    batches: tuple[int, ...] = BATCHES

    def __init__(self, gpu: Gpu, path: Path, size: int, precision: str) -> None:
        self.precision, self._size = precision, size
        self._device = torch_graph.get_torch_device(gpu.index)
        # Building a module draws random weights, which would move the application's own generator.
        with torch.random.fork_rng(devices=[]):
            model = load_model(path)[0]
        with _translate_torch_errors():
            self._model = FusedModel(model.to(self._device), gpu, DTYPES[precision])

    def build_network(self, batch: int) -> "TorchNetwork":
        with _translate_torch_errors():
            return TorchNetwork(self._model, batch, self._size, self._device)


class TorchNetwork:
    def __init__(self, model: FusedModel, batch: int, size: int, device: torch.device) -> None:
        cues, depth, saliency = (
            torch.zeros(batch, channels, size, size, dtype=model.dtype, device=device)
            for channels in (6, 2, 1)
        )

        @torch.inference_mode()
        def forward() -> None:
            model(cues, depth if model.needs_depth else None, saliency)

        self.cues, self.saliency = _to_device_array(cues), _to_device_array(saliency)
        self.depth = _to_device_array(depth) if model.needs_depth else None
        self._model = model  # The graph holds only the addresses of its weights.
        self._replay = torch_graph.capture_graph(forward, device)

    def enqueue(self, stream: int) -> None:
        self._replay(stream)


def _to_device_array(tensor: Tensor) -> DeviceArray:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return DeviceArray.contiguous(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)


@contextmanager
def _translate_torch_errors() -> Iterator[None]:
    """PyTorch reports out-of-memory and an unsupported GPU as a multi-line RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise BackendError(f"PyTorch cannot run the model here: {get_first_line(error)}") from error
