"""Selecting a back end from the registry, creating it and validating it."""

import warnings
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from saledge.backends import registry
from saledge.backends.protocol import Backend, LoadOptions
from saledge.backends.validation import compute_expected_map, validate_backend
from saledge.core.errors import BackendError, InputError
from saledge.core.model_file import ModelFile, is_engine, open_model
from saledge.core.model_info import ModelInfo


def load_backend(path: Path, options: LoadOptions) -> tuple[Backend, ModelInfo, int]:
    """A validated back end for this file, with the model's metadata and the input size."""
    if is_engine(path):
        return _load_engine(path, options)
    model = open_model(path)
    size = model.info.pick_size(options.size)
    if options.backend == "auto":
        backend = _create_fastest_backend(model, size, options)
    else:
        _require_available(options.backend, options.precision)
        backend = create_backend(model, size, options)
    if backend.name != registry.REFERENCE_BACKEND:
        validate_backend(backend, compute_expected_map(model, size))
    return backend, model.info, size


def create_backend(model: ModelFile, size: int, options: LoadOptions) -> Backend:
    """The back end that `options.backend` names. Its network has not been validated."""
    spec = registry.BACKENDS[options.backend]
    if options.precision == "auto":
        options = replace(options, precision=spec.precisions[0])
    return resolve_name(spec.factory)(model, size, options)


def _require_available(backend: str, precision: str) -> None:
    if reason := registry.get_unavailable_reason(backend, precision):
        raise BackendError(reason)


def _create_fastest_backend(model: ModelFile, size: int, options: LoadOptions) -> Backend:
    has_gpu, has_failed = registry.get_gpu_count() > 0, False
    reasons: list[str] = []
    for name, spec in registry.BACKENDS.items():
        if spec.needs_gpu and not has_gpu:
            continue
        if reason := registry.get_unavailable_reason(name, options.precision):
            reasons.append(reason)
            continue
        try:
            backend = create_backend(model, size, replace(options, backend=name))
        except BackendError as error:
            reasons.append(f"the {name} back end failed: {error}")
            has_failed = True
            continue
        if has_failed or (has_gpu and not spec.needs_gpu):
            prefix = "there is a GPU, but " if has_gpu else ""
            warnings.warn(
                f"{prefix}saledge runs on its {name} back end: {'; '.join(reasons)}", stacklevel=4
            )
        return backend
    raise BackendError("; ".join(reasons))


def _load_engine(path: Path, options: LoadOptions) -> tuple[Backend, ModelInfo, int]:
    from saledge.compiler.sidecar import read_engine

    engine = read_engine(path)
    build = engine.build
    for name, value, built_value in (
        ("backend", options.backend, registry.ENGINE_BACKEND),
        ("precision", options.precision, build.precision),
        ("size", options.size, build.size),
        ("calibration", options.calibration, None),
    ):
        if value not in ("auto", None, built_value):
            raise InputError(
                f"{path} is a TensorRT engine in {build.precision} at size {build.size}, got "
                f"{name}={value}: leave {name} out, or load the .onnx file"
            )
    _require_available(registry.ENGINE_BACKEND, build.precision)
    factory = resolve_name(registry.BACKENDS[registry.ENGINE_BACKEND].factory)
    backend = factory(path, build.size, replace(options, precision=build.precision))
    validate_backend(backend, engine.expected_map)
    return backend, engine.info, build.size
