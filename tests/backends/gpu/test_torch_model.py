"""Whole models in the form that runs: their outputs, and their numbers of kernels."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from saledge.backends.gpu.device import Gpu  # noqa: E402
from saledge.backends.gpu.kernels import Kernel  # noqa: E402
from saledge.backends.gpu.torch_model import FusedModel  # noqa: E402
from saledge.core.model_file import open_model  # noqa: E402
from saledge.models.blocks import ConvNormAct  # noqa: E402
from saledge.models.registry import ARCHITECTURES, create_model  # noqa: E402
from saledge.models.weights import load_model  # noqa: E402
from tests.backends.gpu.random_layers import randomise_norms  # noqa: E402

SMALL_CONFIGS = {
    "mcsnet": {"width": 0.125},
    "hanet": {"width": 0.125},
    "mcsnet-vit": {"embed_dim": 64, "feature_layers": [0, 1], "widths": [8, 8, 16, 32]},
}


def run_fused(fused, cues, depth):
    saliency = torch.full_like(cues[:, :1], torch.nan, memory_format=torch.contiguous_format)
    fused(cues, depth, saliency)
    return saliency


def compute_errors(model, cues, depth, gpu, device, dtype):
    fused = FusedModel(copy.deepcopy(model).to(device), gpu, dtype)
    assert not any(isinstance(layer, ConvNormAct) for layer in fused.module.modules())
    actual = run_fused(fused, cues.to(device, dtype), depth.to(device, dtype))
    return (actual.float().cpu() - model.from_cues(cues, depth)).abs()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@pytest.mark.parametrize(
    ("name", "config"),
    [(name, SMALL_CONFIGS.get(name, {})) for name in ARCHITECTURES]
    + [("hanet-lite", {"branch": "layers"})],
    ids=str,
)
def test_every_architecture_keeps_its_output(gpu, torch_device, name, config, dtype):
    model = randomise_norms(create_model(name, config))
    batch, size = (2, 128) if torch_device.type == "cuda" else (1, 32)
    cues, depth = torch.randn(batch, 6, size, size), torch.randn(batch, 2, size, size)
    assert compute_errors(model, cues, depth, gpu, torch_device, dtype).max() < 1e-2


def test_the_bundled_model_keeps_its_output_on_a_photo(gpu, torch_device, photo):
    """Trained weights, unlike random ones, make the output depend on the deepest layers."""
    model = load_model(open_model("mcsnet-lite").path)[0].requires_grad_(False)
    batch, size = (2, 256) if torch_device.type == "cuda" else (1, 64)
    planes = torch.tensor(photo).flip(2).permute(2, 0, 1)[None].float()
    image = torch.nn.functional.interpolate(planes, (size, size), mode="area").byte()
    images = torch.cat([image.roll(index, 3) for index in range(batch)]).permute(0, 2, 3, 1)
    cues = model.colour(images)
    errors = compute_errors(model, cues, cues[:, :2], gpu, torch_device, torch.float16)
    assert errors.mean() < 1e-3
    assert errors.max() < 5e-2


class OperatorRecorder(TorchDispatchMode):
    """Records the PyTorch operators that launch a kernel: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name == "_unsafe_view" or "empty" in name):
            self.names.append(name)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "config", "kernel_count", "operator_count"),
    [
        ("mcsnet-lite", {}, 19, 152),
        ("hanet-lite", {"branch": "layers"}, 19, 249),
        ("mcsnet-vit", {}, 1, 211),
    ],
)
def test_the_number_of_kernels_in_a_frame(
    emulated_cupy, monkeypatch, name, config, kernel_count, operator_count
):
    launches = []
    monkeypatch.setattr(Kernel, "__call__", lambda *arguments, **options: launches.append(None))
    gpu = Gpu()
    with gpu.activate():
        fused = FusedModel(create_model(name, config).eval(), gpu, torch.float16)
    cues, depth, saliency = (torch.zeros(1, channels, 64, 64).half() for channels in (6, 2, 1))
    for _ in ("warm-up", "frame"):
        launches.clear()
        with OperatorRecorder() as recorder:
            fused(cues, depth if fused.needs_depth else None, saliency)
    assert (len(launches), len(recorder.names)) == (kernel_count, operator_count), recorder.names
