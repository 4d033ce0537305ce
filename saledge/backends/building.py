"""`saledge build`: build an engine, and validate it if its target is the local GPU."""

import statistics
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from saledge.backends import registry
from saledge.backends.gpu import create_tensorrt_backend
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.network import BATCHES
from saledge.backends.gpu.tensorrt_network import (
    Engine,
    describe_hardware,
    enable_plugin,
    select_local_target,
)
from saledge.backends.protocol import LoadOptions
from saledge.backends.validation import compute_expected_map, validate_backend
from saledge.compiler.directional import insert_plugin_nodes
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.sidecar import BuildRecord, SavedEngine, write_engine
from saledge.compiler.targets import Target, select_target
from saledge.compiler.tensorrt import CHOICE_VARIABLE, RTX
from saledge.compiler.tensorrt.bindings import IS_RTX, LIBRARY, VERSION
from saledge.compiler.tensorrt.builder import load_cached_engine, require_plugin_support
from saledge.core.errors import BackendError, InputError
from saledge.core.model_file import ModelFile
from saledge.core.version import __version__
from saledge.runtime.probe import create_probe_frame

WARM_UP_RUNS, TIMED_RUNS = 20, 100


@dataclass(frozen=True)
class BuildResult:
    engine: SavedEngine
    is_default: bool
    """Whether it has the settings that `saledge.load` looks for in the cache."""
    plain_ms: float | None = None
    """The plain engine's median time for a batch, or None if it is for another GPU."""
    plugin_ms: float | None = None


def build_engine(
    model: ModelFile,
    options: LoadOptions,
    target: Target | None = None,
    *,
    batch: int = 1,
    plugin: bool = False,
) -> BuildResult:
    """Build through the cache, for `target` or else for `options.device`."""
    size = model.info.pick_size(options.size)
    precision = "fp16" if options.precision == "auto" else options.precision
    if batch not in BATCHES:
        raise InputError(f"batch must be one of {', '.join(map(str, BATCHES))}, got {batch}")
    if plugin:
        require_plugin_support()
    gpu, target = _select_device(target, options.device)
    graph = engine_graph(model.graph, size, precision, options.calibration, batch)
    plugin_graph = insert_plugin_nodes(graph) if plugin else None
    record = BuildRecord(
        size=size,
        batch=batch,
        precision=precision,
        plugin=False,
        target=target.description,
        compute_capability=target.compute_capability,
        library=LIBRARY,
        library_version=VERSION,
        saledge_version=__version__,
    )
    plan = _build_plan(graph, target, gpu)
    plain = SavedEngine(model.info, record, plan, compute_expected_map(model, size))
    default = select_local_target(gpu) if gpu else select_target(target.compute_capability)
    is_default = target.settings == default.settings
    if gpu is None:
        return BuildResult(plain, is_default)
    plain_ms, coarse_map = _validate_engine(plain, gpu, plain.expected_map)
    if plugin_graph is None:
        return BuildResult(plain, is_default, plain_ms)
    with gpu.activate():
        enable_plugin(gpu)
    plan = _build_plan(plugin_graph, target, gpu)
    fused = replace(plain, build=replace(record, plugin=True), plan=plan)
    try:
        return BuildResult(
            fused, False, plain_ms, _validate_engine(fused, gpu, plain.expected_map, coarse_map)[0]
        )
    except BackendError as error:
        raise BackendError(
            f"only the plugin engine fails, so leave out --plugin: {error}"
        ) from error


def _select_device(target: Target | None, device: int) -> tuple[Gpu | None, Target]:
    """The local GPU if it has the target's compute capability, and the target."""
    unavailable_reason = registry.get_unavailable_reason("tensorrt")
    if unavailable_reason is None:
        gpu = Gpu(device)
        local_target = select_local_target(gpu)
        if target is None or target.compute_capability == local_target.compute_capability:
            return gpu, target or local_target
    if target is None:
        raise BackendError(
            f"{unavailable_reason}: to build for another machine, give --target and -o"
        )
    if not IS_RTX:
        reason = unavailable_reason or f"this GPU is not {target.description}"
        raise BackendError(
            f"full TensorRT builds only for the GPU that it runs on, and {reason}: run `saledge "
            f"build` there, or for an RTX card install saledge[rtx] and set {CHOICE_VARIABLE}={RTX}"
        )
    return None, target


def _build_plan(graph: ModelProto, target: Target, gpu: Gpu | None) -> bytes:
    if gpu is None:
        return load_cached_engine(graph, target, "", bytes)

    def require_loadable(plan: bytes) -> bytes:
        Engine(plan)
        return plan

    with gpu.activate():
        return load_cached_engine(graph, target, describe_hardware(gpu), require_loadable)


def _validate_engine(
    engine: SavedEngine, gpu: Gpu, *expected_maps: NDArray[np.uint8]
) -> tuple[float, NDArray[np.uint8]]:
    """Load the engine from a file, and compare its map of the probe with each expected map.

    Returns its network's median milliseconds, and its own coarse map.
    """
    build = engine.build
    with TemporaryDirectory() as directory:
        path = Path(directory) / "candidate.engine"
        write_engine(engine, path)
        options = LoadOptions(precision=build.precision, device=gpu.index)
        backend = create_tensorrt_backend(path, build.size, options)
    with closing(backend):
        for expected_map in expected_maps:
            validate_backend(backend, expected_map)
        frames = [create_probe_frame()]
        times = [backend.time_stages(frames)["network"] for _ in range(WARM_UP_RUNS + TIMED_RUNS)]
        return statistics.median(times[WARM_UP_RUNS:]), backend.run(frames)[0].get_coarse_map()
