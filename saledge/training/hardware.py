"""Where a run trains: its device, its precision, and its rank under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    rank: int
    world_size: int

    def autocast(self) -> torch.autocast:
        """bfloat16 where the hardware has it, else FP16 on a GPU and FP32 on a CPU."""
        if self.device.type == "cpu":
            return torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported())
        has_bfloat = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast("cuda", torch.bfloat16 if has_bfloat else torch.float16)

    def move_module(self, module: nn.Module) -> None:
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for conv in module.modules() if self.device.type == "cpu" else ():
            is_grouped = type(conv) is nn.Conv2d and conv.groups > 1
            if is_grouped and (conv.stride != (1, 1) or conv.kernel_size == (5, 5)):
                conv.__class__ = _Float32Conv

    @contextmanager
    def run_rank_zero_first(self) -> Iterator[None]:
        """The other ranks enter the block after rank 0 has left it, and reuse its cache."""
        if self.rank > 0:
            distributed.barrier()
        yield
        if self.rank == 0 and self.world_size > 1:
            distributed.barrier()

    def broadcast_scores(self, scores: dict[str, float]) -> dict[str, float]:
        """Rank 0's scores, so that every rank takes the same decisions."""
        objects = [scores]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


class _Float32Conv(nn.Conv2d):
    """oneDNN has no fast bfloat16 gradient for a strided or 5x5 depthwise convolution."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)


@contextmanager
def use_hardware() -> Iterator[Hardware]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if not distributed.is_torchelastic_launched():
        yield Hardware(device, 0, 1)
        return
    distributed.init_process_group(timeout=timedelta(hours=2))  # The teacher may take that long.
    try:
        yield Hardware(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
