"""Fakes of the parts of TensorRT that need a GPU, specified by the installed real bindings.

A "plan" here is the ONNX graph, which ONNX Runtime runs over the emulated device's memory, and a
plugin node calls the registered plugin. The preconditions that NVIDIA documents, or that the
library states in its messages, are enforced. It tests our own logic, and proves nothing about a
GPU.
"""

import ctypes
import math
import weakref
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import onnx
from onnx import helper

from saledge.compiler import graph as graphs
from saledge.compiler.directional import PLUGIN_NAME
from saledge.compiler.tensorrt.bindings import IS_RTX, trt
from saledge.core.onnx_session import create_session
from tests.emulation.fake_cupy import machine

ALIGNMENT = 256
STATIC = trt.ExecutionContextAllocationStrategy.STATIC
USER_MANAGED = trt.ExecutionContextAllocationStrategy.USER_MANAGED


def create_mock(kind, **methods):
    """An object with only the real class's attributes."""
    fake = create_autospec(kind, instance=True, spec_set=True)
    for name, function in methods.items():
        getattr(fake, name).side_effect = function
    return fake


class FakeTensorRT:
    def __init__(self, monkeypatch):
        self.header = b"version 1:"
        """Plans with another header fail to load, as after an upgrade."""
        self.builds = self.executions = self.kernel_caches_read = 0
        self.max_workspace_bytes = 8 << 30
        self.build_error = None
        self.execution_errors = []
        """Each fails one call of `execute_async_v3`."""
        self.global_logger = None
        """The first logger that a builder or runtime was given. It receives every message."""
        self.creators = []
        self.real_classes = SimpleNamespace(**vars(trt))
        registry = create_mock(trt.IPluginRegistry, register_creator=self._register_creator)
        monkeypatch.setattr(trt, "Builder", self._create_builder)
        monkeypatch.setattr(trt, "OnnxParser", self._create_parser)
        monkeypatch.setattr(trt, "Runtime", self._create_runtime)
        monkeypatch.setattr(trt, "get_plugin_registry", lambda: registry)

    def log_error(self, message, result=None):
        """TensorRT raises nothing: it logs, and returns `result`."""
        self.global_logger.log(trt.ILogger.Severity.ERROR, message)
        return result

    def _register_creator(self, creator, namespace):
        if any(other.name == creator.name for other in self.creators):
            return self.log_error("a creator of this name is already registered", False)
        self.creators.append(creator)
        return True

    def _create_builder(self, logger):
        self.global_logger = self.global_logger or logger
        assert IS_RTX or machine.context, "full TensorRT builds on the current GPU"

        def create_network(flags):
            assert flags == 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            return SimpleNamespace()

        def build(network, config):
            assert network.parser() is not None, "the parser owns the network's weights"
            if self.build_error:
                return self.log_error(self.build_error)
            self.builds += 1
            flags = [
                name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)
            ]
            return self.header + " ".join(flags).encode() + b"\n" + network.graph

        return create_mock(
            self.real_classes.Builder,
            create_network=create_network,
            create_builder_config=self._create_builder_config,
            build_serialized_network=build,
        )

    def _create_builder_config(self):
        flags = {trt.BuilderFlag.TF32}

        def set_memory_pool_limit(pool, nbytes):
            if nbytes > self.max_workspace_bytes:
                self.log_error("the pool size exceeds the maximum, and is ignored")

        def set_compute_capability(capability, index):
            is_in_range = index < config.num_compute_capabilities
            return is_in_range or self.log_error("index >= num_compute_capabilities", False)

        config = create_mock(
            trt.IBuilderConfig,
            set_flag=flags.add,
            clear_flag=flags.discard,
            get_flag=flags.__contains__,
            set_memory_pool_limit=set_memory_pool_limit,
        )
        if IS_RTX:
            config.num_compute_capabilities = 0
            config.set_compute_capability.side_effect = set_compute_capability
        return config

    def _create_parser(self, network, logger):
        def parse(graph):
            assert not (IS_RTX and PLUGIN_NAME.encode() in graph), "RTX aborts the process"
            assert self.creators or PLUGIN_NAME.encode() not in graph
            assert find_parser_violations(onnx.load_from_string(graph)) == []
            if b"LayerNormalization" in graph:  # As before 10.6, and not fatal.
                self.log_error("a strongly typed network rejects setComputePrecision")
            network.graph = graph
            return True

        parser = _Parser(create_mock(self.real_classes.OnnxParser, parse=parse))
        network.parser = weakref.ref(parser)
        return parser

    def _create_runtime(self, logger):
        self.global_logger = self.global_logger or logger

        def deserialize(plan):
            assert machine.context, "an engine is loaded onto the current GPU"
            if not plan.startswith(self.header):
                self.log_error("the plan is from\nanother version")
                return self.log_error("cudaError 35")
            flags, _, graph = plan[len(self.header) :].partition(b"\n")
            return self._create_engine(onnx.load_from_string(graph), flags.decode().split())

        return create_mock(self.real_classes.Runtime, deserialize_cuda_engine=deserialize)

    def _create_engine(self, model, flags):
        io_tensors = get_io_tensors(model)
        types = {np.dtype("float16"): trt.DataType.HALF, np.dtype("float32"): trt.DataType.FLOAT}

        def create_context(config=None):
            strategy = config.get_execution_context_allocation_strategy() if config else STATIC
            if "REQUIRE_USER_ALLOCATION" in flags and strategy != USER_MANAGED:
                return self.log_error("REQUIRE_USER_ALLOCATION needs a USER_MANAGED context")
            context = _Context(self, model, flags, strategy, config)
            return create_mock(
                trt.IExecutionContext,
                set_device_memory=context.set_device_memory,
                set_tensor_address=context.set_tensor_address,
                execute_async_v3=context.execute,
            )

        engine = create_mock(
            trt.ICudaEngine,
            get_tensor_name=list(io_tensors).__getitem__,
            get_tensor_shape=lambda name: trt.Dims(graphs.get_shape(io_tensors[name])),
            get_tensor_dtype=lambda name: types[get_dtype(io_tensors[name])],
            create_execution_context=create_context,
        )
        engine.num_io_tensors = len(io_tensors)
        engine.device_memory_size_v2 = get_activation_nbytes(model)
        if IS_RTX:
            engine.create_runtime_config.side_effect = self._create_runtime_config
        return engine

    def _create_runtime_config(self):
        strategies = [STATIC]
        kernels = create_mock(
            trt.IRuntimeCache, serialize=self._write_kernels, deserialize=self._read_kernels
        )
        config = create_mock(
            trt.IRuntimeConfig,
            create_runtime_cache=lambda: kernels,
            set_execution_context_allocation_strategy=strategies.append,
            get_execution_context_allocation_strategy=lambda: strategies[-1],
        )
        config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.LAZY
        )
        return config

    def _write_kernels(self):
        return b"kernels" if machine.context else self.log_error("no current CUDA context")

    def _read_kernels(self, stored):
        self.kernel_caches_read += 1
        is_valid = bool(machine.context) and stored == b"kernels"
        return is_valid or self.log_error("incompatible runtime cache", False)


class _Parser:
    """A mock is in a reference cycle, whereas this is freed with its last reference."""

    def __init__(self, mock):
        self._mock = mock

    def __getattr__(self, name):
        return getattr(self._mock, name)


class _Context:
    """The state and the rules of an IExecutionContext."""

    def __init__(self, library, model, flags, strategy, config):
        self.library, self.model, self.flags, self.config = library, model, flags, config
        self.is_user_managed = strategy == USER_MANAGED
        self.device, self.tensors = machine.device, get_io_tensors(model)
        self.run = create_runner(model, library.creators)
        self.views, self.activations, self.has_run = {}, None, False

    def set_device_memory(self, address, nbytes):
        if not self.is_user_managed:
            self.library.log_error("the context is not USER_MANAGED")
        elif nbytes < get_activation_nbytes(self.model):
            self.library.log_error("the activation memory is too small")
        else:
            self.activations = self._view_memory(address, nbytes)

    def set_tensor_address(self, name, address):
        tensor = self.tensors[name]
        memory = self._view_memory(address, get_nbytes(tensor))
        if memory is not None:
            self.views[name] = memory.view(get_dtype(tensor)).reshape(graphs.get_shape(tensor))
        return memory is not None

    def execute(self, handle):
        self.library.executions += 1
        stream = machine.find_stream(handle)
        error = self._find_error(is_capturing=stream.captured is not None)
        if error:
            return self.library.log_error(error, False)
        self.has_run = True
        stream.push(self._run_network)
        return True

    def _find_error(self, is_capturing):
        if self.library.execution_errors:
            return self.library.execution_errors.pop(0)
        if machine.device != self.device:
            return "the context belongs to another GPU"
        if self.views.keys() != self.tensors.keys():
            return "a tensor has no address"
        if self.is_user_managed and self.activations is None:
            return "set_device_memory was not called"
        if is_capturing and not self.has_run:
            return "the first enqueue initialises resources, and cannot be captured"
        return self._find_rtx_capture_error() if is_capturing and IS_RTX else None

    def _find_rtx_capture_error(self):
        if "REQUIRE_USER_ALLOCATION" not in self.flags:
            return "the engine is not stream capturable"
        if self.config.cuda_graph_strategy != trt.CudaGraphStrategy.DISABLED:
            return "the context captures its own graph"
        # The library reports no error here, but the captured graph could go stale.
        if self.config.dynamic_shapes_kernel_specialization_strategy.name == "LAZY":
            return "lazily specialised kernels would replace the captured ones"
        return None

    def _run_network(self):
        feeds = {tensor.name: self.views[tensor.name] for tensor in self.model.graph.input}
        self.views["saliency"][...] = self.run(feeds)
        if self.activations is not None:
            self.activations[...] = 0xFF

    def _view_memory(self, address, nbytes):
        if not address or address % ALIGNMENT:
            return self.library.log_error(f"the address is null or not aligned to {ALIGNMENT}")
        region = machine.find_region(address)
        assert region.device == self.device and address + nbytes <= region.ptr + region.size
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def find_parser_violations(model):
    """What the ONNX parser of TensorRT 10.3, the oldest supported, rejects in our operators."""
    constants = graphs.get_constants(model)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    violations = [] if 9 <= opset <= 20 else [f"opset {opset}"]
    for node in model.graph.node:
        kind, is_supported = node.op_type, True
        if kind.startswith("Reduce"):
            is_supported = all(name in constants for name in node.input[1:])
        elif kind == "Resize":
            is_supported = not graphs.get_attribute(node, "antialias", 0)
        elif kind in ("QuantizeLinear", "DequantizeLinear"):
            scale, *zero_points = (constants[name] for name in node.input[1:])
            is_symmetric = all(point.dtype == np.int8 and not point.any() for point in zero_points)
            is_supported = is_symmetric and (scale > 0).all()
        if not is_supported:
            violations.append(f"{kind} {node.name}")
    return violations


def get_io_tensors(model):
    return {tensor.name: tensor for tensor in (*model.graph.input, *model.graph.output)}


def get_nbytes(tensor):
    return math.prod(graphs.get_shape(tensor)) * get_dtype(tensor).itemsize


def get_activation_nbytes(model):
    """The output's size, so that the pool reuses activations freed too soon for the output."""
    return get_nbytes(model.graph.output[0])


def get_dtype(tensor):
    return np.dtype(helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type))


def create_runner(model, creators):
    """Runs the graph up to each plugin node, then the plugin, and so on to the output."""
    infos, constants = graphs.get_tensor_infos(model), graphs.get_constants(model)
    plugins = [node for node in model.graph.node if node.op_type == PLUGIN_NAME]
    ordinary = [node for node in model.graph.node if node.op_type != PLUGIN_NAME]
    sessions = []
    for plugin_count, end in enumerate([*(node.input[0] for node in plugins), "saliency"]):
        inputs = [*model.graph.input, *(infos[node.output[0]] for node in plugins[:plugin_count])]
        part = graphs.rebuild_graph(model, ordinary, constants, inputs=inputs, outputs=[infos[end]])
        sessions.append(create_session(part))

    def run(feeds):
        for node, session in zip(plugins, sessions, strict=False):
            inputs = [session.run(None, feeds)[0], *(constants[name] for name in node.input[1:])]
            feeds[node.output[0]] = run_plugin(creators[0], inputs)
        return sessions[-1].run(None, feeds)[0]

    return run


def retain_plugin(plugin):
    """Take a reference, as TensorRT does: 10.3 corrupts the heap if Python frees a plugin."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    return plugin


def run_plugin(creator, arrays):
    plugin = retain_plugin(
        creator.create_plugin("layer", creator.field_names, trt.TensorRTPhase.RUNTIME)
    )
    descriptions = [trt.PluginTensorDesc() for _ in arrays]
    for description, array in zip(descriptions, arrays, strict=True):
        description.dims = trt.Dims(array.shape)
    inputs = [arrays[0].transpose(0, 2, 3, 1).copy(), *(array.copy() for array in arrays[1:])]
    output = np.empty_like(inputs[0])
    addresses = [array.ctypes.data for array in inputs]
    attached = retain_plugin(plugin.attach_to_context(None))
    # The bindings fail unless the plugin implements both of these.
    attached.set_tactic(0)
    attached.on_shape_change(descriptions, descriptions[:1])
    attached.enqueue(descriptions, descriptions[:1], addresses, [output.ctypes.data], 0, 0)
    return output.transpose(0, 3, 1, 2).copy()
