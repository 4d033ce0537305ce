"""The GPU back ends: one pipeline, around a TensorRT or a PyTorch network.

Each factory validates the kernels against the CPU, and leaves the network to the load check.
"""

from pathlib import Path

from saledge.backends.protocol import Backend, LoadOptions
from saledge.core.model_file import ModelFile


def create_tensorrt_backend(model: ModelFile | Path, size: int, options: LoadOptions) -> Backend:
    """`model` is an ONNX model, or the path of an `.engine` file."""
    from saledge.backends.gpu.device import Gpu, translate_import_error
    from saledge.backends.gpu.pipeline import GpuBackend

    gpu = Gpu(options.device)
    with gpu.activate(), translate_import_error("TensorRT", "run `saledge doctor`"):
        from saledge.backends.gpu.tensorrt_network import TensorRTNetworks
    with gpu.activate("loading the model"):
        networks = TensorRTNetworks(gpu, model, size, options.precision, options.calibration)
    backend = GpuBackend("tensorrt", gpu, networks, options.threads)
    backend.validate_kernels()
    return backend


def create_cuda_backend(model: ModelFile, size: int, options: LoadOptions) -> Backend:
    from saledge.backends.gpu.device import Gpu, translate_import_error
    from saledge.backends.gpu.pipeline import GpuBackend

    gpu = Gpu(options.device)
    with gpu.activate(), translate_import_error("PyTorch", "pip install torch"):
        from saledge.backends.gpu.torch_network import TorchNetworks
    with gpu.activate("loading the model"):
        networks = TorchNetworks(gpu, model.path, size, options.precision)
    backend = GpuBackend("cuda", gpu, networks, options.threads)
    backend.validate_kernels()
    return backend
