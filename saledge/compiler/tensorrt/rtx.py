"""The calls that only TensorRT-RTX has."""

import weakref
from collections.abc import Callable
from typing import Protocol

import tensorrt_rtx as rtx

from saledge.compiler import cache
from saledge.compiler.targets import Target
from saledge.compiler.tensorrt.bindings import capture_log, raise_on_logged_error
from saledge.core.errors import BackendError


class DeviceMemory(Protocol):
    """An allocation on the GPU, aligned to 256 bytes, that is freed with this object."""

    @property
    def address(self) -> int: ...


def get_compute_capability(target: Target) -> "rtx.ComputeCapability":
    name = "SM" + target.compute_capability.replace(".", "")
    if name not in rtx.ComputeCapability.__members__:
        raise BackendError(
            f"TensorRT-RTX cannot build for {target.description} (compute capability "
            f"{target.compute_capability}): run `saledge build` on that device, with full TensorRT"
        )
    return rtx.ComputeCapability.__members__[name]


def configure_target(config: "rtx.IBuilderConfig", target: Target) -> None:
    """Build for the target's architecture alone, and so that a CUDA graph can capture it."""
    with capture_log() as log:
        config.num_compute_capabilities = 1
        is_set = config.set_compute_capability(get_compute_capability(target), 0)
        log.require_result(is_set, f"select compute capability {target.compute_capability}")
        config.set_flag(rtx.BuilderFlag.REQUIRE_USER_ALLOCATION)


def create_context(
    engine: "rtx.ICudaEngine", key: str, allocate: Callable[[int], DeviceMemory]
) -> tuple["rtx.IExecutionContext", Callable[[], None]]:
    """A context that a CUDA graph can capture, and a function to call once it has run.

    TensorRT-RTX compiles an engine's kernels on the GPU that runs it. That function caches them
    under `key`. `allocate(nbytes)` provides the activation memory, which the context keeps alive.
    """
    name = f"{key}.kernels"
    with capture_log() as log:
        config = log.require_result(engine.create_runtime_config(), "configure its runtime")
        _configure_for_capture(config)
        kernels = log.require_result(config.create_runtime_cache(), "create a kernel cache")
        stored = cache.read_entry(name)
        # It rejects kernels from another driver, which is not an error: it compiles them again.
        with capture_log():
            is_cached = stored is not None and kernels.deserialize(stored)
        log.require_result(config.set_runtime_cache(kernels), "use its kernel cache")
        context = engine.create_execution_context(config)
        context = log.require_result(context, "create an execution context")
    nbytes = max(engine.device_memory_size_v2, 1)  # An empty allocation has a null address.
    memory = allocate(nbytes)
    # These must outlive the context, at exit too.
    weakref.finalize(context, lambda *_: None, config, kernels, memory).atexit = False
    with raise_on_logged_error("set the context's activation memory"):
        context.set_device_memory(memory.address, nbytes)

    def store_kernels() -> None:
        compiled = None if is_cached else kernels.serialize()
        if compiled is not None:
            cache.write_entry(name, bytes(compiled))

    return context, store_kernels


def _configure_for_capture(config: "rtx.IRuntimeConfig") -> None:
    # An engine built with REQUIRE_USER_ALLOCATION accepts no other strategy.
    config.set_execution_context_allocation_strategy(
        rtx.ExecutionContextAllocationStrategy.USER_MANAGED
    )
    # The default, LAZY, may swap kernels in the background, after our graph has captured them.
    config.dynamic_shapes_kernel_specialization_strategy = (
        rtx.DynamicShapesKernelSpecializationStrategy.EAGER
    )
    # Its own graph capture conflicts with ours.
    config.cuda_graph_strategy = rtx.CudaGraphStrategy.DISABLED
