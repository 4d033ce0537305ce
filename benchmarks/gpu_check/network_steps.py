"""The `cuda` back end's network and its kernels, against PyTorch's libraries, in CUDA graphs."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.gpu_check.kernel_steps import ColourInPyTorch, Rows, call_on_each
from benchmarks.gpu_check.timing import Workload, create_row, measure_replay_us
from saledge.backends.gpu import torch_graph
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.directional import fuse_directional
from saledge.backends.gpu.prepare import ColourKernel
from saledge.backends.gpu.torch_layers import fold_layers
from saledge.backends.gpu.torch_model import FusedModel
from saledge.backends.gpu.torch_network import TorchNetwork
from saledge.media.frame import Frame
from saledge.models.blocks import DirectionalAttention
from saledge.models.weights import load_model

CALLS_PER_GRAPH = 20


def time_directional(gpu: Gpu, workload: Workload) -> Rows:
    device = torch_graph.get_torch_device(workload.device)
    for block, features in _find_directional_blocks(workload):
        plain, fused = (nn.Sequential(copy.deepcopy(block)).to(device) for _ in range(2))
        if not fuse_directional(fused, gpu):
            raise AssertionError("the directional attention kernel does not cover this block")
        fold_layers(plain)
        plain.to(dtype=torch.float16, memory_format=torch.channels_last)
        for batch in (1, workload.batch):
            x = features.repeat(batch, 1, 1, 1).to(device, torch.float16)
            x = x.contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(fused(x), plain(x), atol=0.05, rtol=0.02)
            works = (partial(call_on_each, form, [x] * CALLS_PER_GRAPH) for form in (fused, plain))
            kernel_us, cudnn_us = (
                measure_replay_us(
                    gpu, torch_graph.capture_graph(work, device), workload, CALLS_PER_GRAPH
                )
                for work in works
            )
            name = "directional attention, " + "x".join(map(str, x.shape))
            yield create_row(f"{name}, kernel", kernel_us, "us")
            yield create_row(f"{name}, cuDNN", cudnn_us, "us")
            yield create_row(f"{name}, against that", cudnn_us / kernel_us, "x", at_least=2)


def _find_directional_blocks(workload: Workload) -> list[tuple[nn.Module, Tensor]]:
    """The model's blocks, each with its input on a real frame."""
    model_file, size = workload.open_model()
    model, block_inputs = load_model(model_file.path)[0].requires_grad_(False), []
    hooks = [
        block.register_forward_pre_hook(
            lambda block, inputs: block_inputs.append((block, inputs[0]))
        )
        for block in model.modules()
        if isinstance(block, DirectionalAttention)
    ]
    model.from_cues(
        ColourInPyTorch(size, 1)(torch.from_numpy(workload.create_frames()[0])[None]).float()
    )
    for hook in hooks:
        hook.remove()
    return block_inputs


def time_network(gpu: Gpu, workload: Workload) -> Rows:
    """It has no target. It shows whether our kernels are faster than cuDNN on this GPU."""
    (model_file, size), device = (
        workload.open_model(),
        torch_graph.get_torch_device(workload.device),
    )
    for label, kernels in (("our kernels", gpu), ("cuDNN", None)):
        model = FusedModel(load_model(model_file.path)[0].to(device), kernels, torch.float16)
        for batch in (1, workload.batch):
            network = TorchNetwork(model, batch, size, device)
            frames = [Frame(pixels) for pixels in workload.create_frames()[:batch]]
            arrays = [gpu.upload(frame.pixels) for frame in frames]
            ColourKernel(gpu)(frames, arrays, network.cues)
            name = f"network, batch {batch}, on {label}"
            yield create_row(name, measure_replay_us(gpu, network.enqueue, workload), "us")
