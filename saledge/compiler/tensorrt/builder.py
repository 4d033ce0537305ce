"""The strongly typed build, which is the same from TensorRT 10.3 to 11 and on TensorRT-RTX."""

import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx import ModelProto

from saledge.compiler import cache
from saledge.compiler.directional import PLUGIN_NAME
from saledge.compiler.targets import Target
from saledge.compiler.tensorrt.bindings import IS_RTX, LIBRARY, LOGGER, VERSION, capture_log, trt
from saledge.core.errors import BackendError

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """A serialized engine, and the verbose log of its build."""

    data: bytes
    log: str


def require_plugin_support() -> None:
    if IS_RTX:
        raise BackendError(
            "TensorRT-RTX cannot run the directional attention plugin: leave out --plugin, "
            "or use full TensorRT"
        )


def compute_engine_key(graph: ModelProto, target: Target, hardware: str) -> str:
    """All that an engine depends on. `hardware` names the GPU, on which full TensorRT tunes."""
    system = (LIBRARY, VERSION, platform.system(), platform.machine(), "" if IS_RTX else hardware)
    return cache.compute_key(graph.SerializeToString(), repr(target.settings), *system)


def load_cached_engine(
    graph: ModelProto, target: Target, hardware: str, load: Callable[[bytes], T]
) -> T:
    """`load` the graph's cached plan, which is built first if it is missing, truncated or stale."""

    def build_plan_bytes() -> bytes:
        if not IS_RTX:
            logging.getLogger("saledge").warning(
                "saledge: building a TensorRT engine for %s. This can take minutes, once.",
                target.description,
            )
        return build_plan(graph, target).data

    return cache.load_or_build(
        f"{compute_engine_key(graph, target, hardware)}.plan", build_plan_bytes, load
    )


def build_plan(graph: ModelProto, target: Target, *, describe_layers: bool = False) -> Plan:
    """Build a graph of fixed shapes, in the precisions that it holds.

    Full TensorRT builds for the current CUDA device; TensorRT-RTX needs none. With
    `describe_layers`, the log ends in a table of the fused layers and their data types.
    """
    if any(node.op_type == PLUGIN_NAME for node in graph.graph.node):
        require_plugin_support()  # Its parser would abort the process.
    with capture_log() as log:
        builder = log.construct_object(lambda: trt.Builder(LOGGER), "start its builder")
        config = _create_config(builder, target)
        if describe_layers:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = log.require_result(builder.create_network(flags), "create a network")
        # The parser owns the weights, so it has to outlive the build.
        parser = log.construct_object(
            lambda: trt.OnnxParser(network, LOGGER), "start its ONNX parser"
        )
        serialized = graph.SerializeToString()
        _parse_model(parser, serialized)
        plan = log.require_result(
            builder.build_serialized_network(network, config), "build the engine"
        )
        return Plan(bytes(plan), "\n".join(log.lines))


def _parse_model(parser: "trt.OnnxParser", serialized: bytes) -> None:
    # Before 10.6, the parser makes a rejected call for each LayerNormalization, and still succeeds.
    # A separate log stops that error from being reported as the cause of a later failure.
    with capture_log() as log:
        if not parser.parse(serialized):
            if parser.num_errors:
                # It names the node on one line, then quotes each error that was logged.
                log.errors.insert(0, " ".join(str(parser.get_error(0)).splitlines()[:2]))
            raise log.create_error("read the model")


def _create_config(builder: "trt.Builder", target: Target) -> "trt.IBuilderConfig":
    # TensorRT logs an error for a workspace limit above the maximum, and keeps its default.
    # A separate log stops that error from being reported as the cause of a later failure.
    with capture_log() as log:
        config = log.require_result(builder.create_builder_config(), "create a build configuration")
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, target.workspace_mib << 20)
        config.builder_optimization_level = target.optimization_level
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 would truncate FP32's mantissa.
    if IS_RTX:
        from saledge.compiler.tensorrt import rtx

        rtx_config: Any = config
        rtx.configure_target(rtx_config, target)
    return config
