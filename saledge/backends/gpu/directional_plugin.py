"""The directional attention kernel as a TensorRT plugin.

It is a class-based IPluginV3, because TensorRT 10.3 has no decorators. Its inputs are the features
and the two arrays of packed weights, so it has no state to serialize and allocates nothing.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cache

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.directional_kernel import DirectionalKernel
from saledge.compiler.directional import HIDDEN_WIDTHS, LENGTHS, PLUGIN_NAME, PLUGIN_VERSION
from saledge.compiler.tensorrt.bindings import capture_log, trt

Kernels = Mapping[tuple[int, int], DirectionalKernel]
"""By length and hidden width."""

FEATURES = (trt.DataType.HALF, trt.TensorFormat.HWC8)
LAYOUTS = (
    FEATURES,
    (trt.DataType.HALF, trt.TensorFormat.LINEAR),
    (trt.DataType.FLOAT, trt.TensorFormat.LINEAR),
    FEATURES,
)
"""Of the three inputs and the output. With channels a multiple of 8, HWC8 is channels-last."""

NO_FIELDS = trt.PluginFieldCollection_(trt.PluginFieldCollection([]))
"""TensorRT 10.3 keeps a bare pointer to the fields that a plugin returns, so they live here."""


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """Make one only to hand to TensorRT, which owns it: 10.3 crashes if Python frees one."""

    def __init__(self, kernels: Kernels) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name = PLUGIN_NAME
        self.plugin_version = PLUGIN_VERSION
        self.plugin_namespace = ""
        self.num_outputs = 1
        self.kernels = kernels

    def get_capability_interface(self, kind: "trt.PluginCapabilityType") -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        return Plugin(self.kernels)

    def attach_to_context(self, context: "trt.IPluginResourceContext") -> "Plugin":
        return self.clone()

    def get_fields_to_serialize(self) -> "trt.PluginFieldCollection_":
        return NO_FIELDS

    def get_output_data_types(self, input_types: Sequence["trt.DataType"]) -> list["trt.DataType"]:
        return [input_types[0]]

    def get_output_shapes(
        self,
        inputs: Sequence["trt.DimsExprs"],
        shape_inputs: Sequence["trt.DimsExprs"],
        builder: "trt.IExprBuilder",
    ) -> list["trt.DimsExprs"]:
        return [inputs[0]]

    def supports_format_combination(
        self, position: int, tensors: Sequence["trt.DynamicPluginTensorDesc"], input_count: int
    ) -> bool:
        description = tensors[position].desc
        return bool((description.type, description.format) == LAYOUTS[position])

    def configure_plugin(self, inputs: object, outputs: object) -> None:
        """TensorRT requires this and the next two, but `enqueue` is given all that it needs."""

    def on_shape_change(self, inputs: object, outputs: object) -> None:
        pass

    def set_tactic(self, tactic: int) -> None:
        pass

    def enqueue(
        self,
        input_descriptions: Sequence["trt.PluginTensorDesc"],
        output_descriptions: Sequence["trt.PluginTensorDesc"],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        features, filters = input_descriptions[0].dims, input_descriptions[1].dims
        shape = [features[axis] for axis in range(4)]
        self.kernels[filters[2], filters[3]]((*inputs, *outputs), shape, stream)


class Creator(trt.IPluginCreatorV3One):
    def __init__(self) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = PLUGIN_NAME
        self.plugin_version = PLUGIN_VERSION
        self.plugin_namespace = ""
        self.field_names = NO_FIELDS
        self.kernels: Kernels = {}

    def create_plugin(self, name: str, fields: object, phase: "trt.TensorRTPhase") -> Plugin:
        return Plugin(self.kernels)


def register_plugin(device: int) -> None:
    """Let TensorRT build and load engines that hold the plugin, on this GPU, which is active."""
    _register_creator().kernels = compile_kernels(device)


@cache
def compile_kernels(device: int) -> Kernels:
    # These live as long as the process, so they must not hold on to a detector's memory pool.
    gpu = Gpu(device)
    variants = itertools.product(LENGTHS, HIDDEN_WIDTHS)
    return {variant: DirectionalKernel(gpu, *variant) for variant in variants}


@cache
def _register_creator() -> Creator:
    creator = Creator()
    with capture_log() as log:
        registry = log.require_result(trt.get_plugin_registry(), "find its plugin registry")
        log.require_result(registry.register_creator(creator, ""), "register the plugin")
    return creator
