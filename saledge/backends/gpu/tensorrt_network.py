"""A TensorRT engine as the GPU pipeline's network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from saledge.backends.gpu.arrays import DeviceArray
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.network import BATCHES
from saledge.compiler import cache
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.sidecar import SavedEngine, read_engine
from saledge.compiler.targets import Target, select_target
from saledge.compiler.tensorrt import CHOICE_VARIABLE
from saledge.compiler.tensorrt.bindings import IS_RTX, LIBRARY, LOGGER, VERSION, capture_log, trt
from saledge.compiler.tensorrt.builder import load_cached_engine, require_plugin_support
from saledge.core import jetson
from saledge.core.errors import BackendError, ModelError
from saledge.core.model_file import ModelFile
from saledge.core.model_info import CUES, DEPTH, SALIENCY


class Engine:
    """A plan, loaded onto the active GPU."""

    def __init__(self, plan: bytes) -> None:
        with capture_log() as log:
            self._runtime = log.construct_object(lambda: trt.Runtime(LOGGER), "start its runtime")
            engine = self._runtime.deserialize_cuda_engine(plan)
            self.handle = log.require_result(engine, "load the engine")
        self.key = cache.compute_key(plan)


class TensorRTNetwork:
    """An engine with its buffers, replayed as a CUDA graph."""

    def __init__(self, gpu: Gpu, engine: Engine) -> None:
        self._engine = engine
        self._context, after_first_run = _create_context(gpu, engine)
        names = map(engine.handle.get_tensor_name, range(engine.handle.num_io_tensors))
        # The context holds only their addresses.
        self._buffers = {name: self._bind_tensor(gpu, name) for name in names}
        self.cues, self.saliency = self._buffers[CUES], self._buffers[SALIENCY]
        self.depth = self._buffers.get(DEPTH)
        self._replay = gpu.capture(partial(_execute_context, self._context))
        after_first_run()

    def enqueue(self, stream: int) -> None:
        self._replay(stream)

    def _bind_tensor(self, gpu: Gpu, name: str) -> DeviceArray:
        engine = self._engine.handle
        dimensions = engine.get_tensor_shape(name)
        shape = tuple(dimensions[axis] for axis in range(len(dimensions)))
        buffer = gpu.allocate(shape, trt.nptype(engine.get_tensor_dtype(name)))
        with capture_log() as log:
            log.require_result(
                self._context.set_tensor_address(name, buffer.address), f"bind {name}"
            )
        return buffer


class TensorRTNetworks:
    """One engine for each batch size of an `.onnx` file, through the cache; or an `.engine`."""

    def __init__(
        self,
        gpu: Gpu,
        model: ModelFile | Path,
        size: int,
        precision: str,
        calibration: Path | None = None,
    ) -> None:
        self.precision = precision
        self._gpu, self._size, self._calibration = gpu, size, calibration
        self._path = model if isinstance(model, Path) else model.path
        self._source = read_engine(model) if isinstance(model, Path) else model.graph
        self.batches: tuple[int, ...] = BATCHES
        if isinstance(self._source, SavedEngine):
            self.batches = (self._source.build.batch,)

    def build_network(self, batch: int) -> TensorRTNetwork:
        gpu, source = self._gpu, self._source
        if isinstance(source, ModelProto):
            graph = engine_graph(source, self._size, self.precision, self._calibration, batch)
            return TensorRTNetwork(
                gpu,
                load_cached_engine(graph, select_local_target(gpu), describe_hardware(gpu), Engine),
            )
        return TensorRTNetwork(gpu, _load_saved_engine(gpu, source, self._path))


def select_local_target(gpu: Gpu) -> Target:
    return select_target("{}.{}".format(*gpu.compute_capability), jetson.get_board_name())


def describe_hardware(gpu: Gpu) -> str:
    """Every Orin's GPU has the same name, so the board's name is included."""
    return f"{gpu.name} {jetson.get_board_name()}"


def enable_plugin(gpu: Gpu) -> None:
    require_plugin_support()
    from saledge.backends.gpu.directional_plugin import register_plugin

    register_plugin(gpu.index)


def _load_saved_engine(gpu: Gpu, saved: SavedEngine, path: Path) -> Engine:
    build = saved.build
    if build.library != LIBRARY:
        raise ModelError(
            f"{path} was built with {build.library}, and {LIBRARY} cannot load it: install "
            f"that and set {CHOICE_VARIABLE}={build.library}, or run `saledge build` here"
        )
    if build.plugin:
        enable_plugin(gpu)
    try:
        return Engine(saved.plan)
    except BackendError as error:
        raise ModelError(
            f"{path} is for {build.target} and version {build.library_version}, and does not "
            f"load on {gpu.name} with {VERSION}: run `saledge build` here ({error})"
        ) from error


def _execute_context(context: "trt.IExecutionContext", stream: int) -> None:
    with capture_log() as log:
        log.require_result(context.execute_async_v3(stream), "run the engine")


def _create_context(gpu: Gpu, engine: Engine) -> tuple["trt.IExecutionContext", Callable[[], None]]:
    if IS_RTX:
        from saledge.compiler.tensorrt import rtx

        create: Any = rtx.create_context  # The two libraries' types differ only in name.
        key = cache.compute_key(engine.key, gpu.name)
        return create(engine.handle, key, lambda nbytes: gpu.allocate((nbytes,), np.uint8))
    with capture_log() as log:
        context = engine.handle.create_execution_context()
        return log.require_result(context, "create an execution context"), lambda: None
