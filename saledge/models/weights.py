"""Loading a PyTorch module from a model file or a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saledge.core.errors import ModelError
from saledge.core.files import write_atomically
from saledge.core.model_info import ModelInfo
from saledge.models.base import SaliencyModel
from saledge.models.int8_storage import SCALE_SUFFIX, dequantize_matrix
from saledge.models.registry import create_model

FileContents = tuple[dict[str, Tensor], dict[str, str]]
"""A file's tensors and metadata."""


def load_model(path: Path) -> tuple[SaliencyModel, ModelInfo]:
    """The float32 module, in eval mode, that an `.onnx` or `.safetensors` file holds."""
    tensors, metadata = _read_weights_file(path)
    info = ModelInfo.from_metadata(metadata, str(path))
    model = create_model(info.architecture, info.config)
    state = model.state_dict()
    for name, expected in state.items():
        if (
            expected.is_floating_point()
            and getattr(tensors.get(name), "shape", 0) != expected.shape
        ):
            raise ModelError(f"{path} has no tensor {name} of shape {tuple(expected.shape)}")
    model.load_state_dict({name: tensors.get(name, state[name]) for name in state})
    return model.eval(), info


def read_model_info(path: Path) -> ModelInfo:
    """The metadata of an `.onnx` or `.safetensors` file."""
    return ModelInfo.from_metadata(_read_weights_file(path)[1], str(path))


def load_average(paths: Sequence[Path]) -> tuple[SaliencyModel, ModelInfo]:
    """The last file's model, with the mean of all the files' weights.

    The others must be of its own run or of one that it was fine-tuned from: between unrelated
    weights, the mean is meaningless.
    """
    *others, (model, info) = map(load_model, paths)
    if not others:
        return model, info
    for path, (other, other_info) in zip(paths, others, strict=False):
        if not (
            other.config == model.config and _is_descendant(info.provenance, other_info.provenance)
        ):
            raise ModelError(f"cannot average {path}: {paths[-1]} was not trained from its run")
    states = [other.state_dict() for other, _ in others]
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(torch.stack([weight, *(state[name] for state in states)]).mean(0))
    averaged = {"averaged_with": [other.provenance.get("steps") for _, other in others]}
    return model, replace(info, provenance=info.provenance | averaged | {"validation": None})


def _is_descendant(provenance: Mapping[str, Any], ancestor: Mapping[str, Any]) -> bool:
    # A run that was resumed by a later release also lists that release's new settings.
    settings = ancestor.get("recipe", {}).keys() - {"epochs"}

    def identify_run(record: Mapping[str, Any]) -> Any:
        recipe = record.get("recipe", {})
        return {key: recipe.get(key) for key in settings}, record.get("data"), record.get("parent")

    is_same_run = identify_run(provenance) == identify_run(ancestor)
    return is_same_run or (
        "parent" in provenance and _is_descendant(provenance["parent"], ancestor)
    )


def read_tensors(path: Path) -> FileContents:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path} as a safetensors checkpoint: {error}") from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    from safetensors.torch import save

    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(packed, dict(metadata)))


def _read_weights_file(path: Path) -> FileContents:
    return _read_onnx(path) if path.suffix.lower() == ".onnx" else read_tensors(path)


def _read_onnx(path: Path) -> FileContents:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf")
    except (OSError, DecodeError) as error:
        raise ModelError(f"cannot read {path} as an ONNX model: {error}") from error
    tensors = {
        tensor.name: torch.from_numpy(onnx.numpy_helper.to_array(tensor).copy())
        for tensor in model.graph.initializer
    }
    for name, values in tensors.items():
        if values.dtype == torch.int8:
            scales = tensors.get(name + SCALE_SUFFIX)
            if scales is None or values.ndim != 2 or scales.shape != values.shape[:1]:
                raise ModelError(f"{path} has no scale for each row of the int8 tensor {name}")
            tensors[name] = dequantize_matrix(values, scales)
    return tensors, {entry.key: entry.value for entry in model.metadata_props}
