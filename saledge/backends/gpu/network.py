"""The GPU pipeline's only variable part."""

from typing import Protocol

from saledge.backends.gpu.arrays import DeviceArray


class Network(Protocol):
    """A network of one fixed shape, which owns its contiguous float16 or float32 buffers.

    It captures its CUDA graph when it is made. The pipeline calls it with its GPU active, and
    from one thread at a time.
    """

    cues: DeviceArray
    """(batch, 6, size, size), which the colour kernel fills."""
    depth: DeviceArray | None
    """(batch, 2, size, size), for RGB-D models."""
    saliency: DeviceArray
    """(batch, 1, size, size) probabilities."""

    def enqueue(self, stream: int) -> None:
        """Queue one run on the stream with this handle, without waiting or allocating."""


class Networks(Protocol):
    """Builds one model's network for each batch size."""

    precision: str
    batches: tuple[int, ...]
    """The batch sizes, ascending. The first is built at load, and the others on first use."""

    def build_network(self, batch: int) -> Network: ...


BATCHES = (1, 8, 32)
"""Each costs a graph and its memory, so there are few, and a batch is padded up to the next."""
