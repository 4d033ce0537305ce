"""`saledge build`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from saledge.cli import options
from saledge.cli.console import print_warning
from saledge.core.bundled import DEFAULT_MODEL

if TYPE_CHECKING:
    from saledge.backends.building import BuildResult


def run_build(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A bundled model's name, or an .onnx file.")
    ] = DEFAULT_MODEL,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="A name such as rtx-40 or orin-nano, or a .toml file. By default, this GPU.",
        ),
    ] = None,
    output_path: Annotated[
        Path | None,
        options.declare_output("Save it as this .engine file, with a sidecar."),
    ] = None,
    precision: options.Precision = "auto",
    size: options.Size = None,
    calibration: options.Calibration = None,
    batch: Annotated[int, typer.Option("--batch", help="Frames per run: 1, 8 or 32.")] = 1,
    plugin: Annotated[
        bool,
        typer.Option(
            "--plugin", help="Use the fused directional attention kernel, and compare its speed."
        ),
    ] = False,
    device: options.Device = 0,
) -> None:
    """Build a TensorRT engine, into the cache or a file."""
    from saledge.backends.build_output import build_and_store_engine
    from saledge.backends.protocol import LoadOptions
    from saledge.compiler.cache import get_cache_directory
    from saledge.compiler.sidecar import get_sidecar_path

    settings = LoadOptions("tensorrt", precision, size, calibration, device)
    result = build_and_store_engine(
        model, settings, target, output_path, batch=batch, plugin=plugin
    )
    print(*_format_result(result), sep="\n")
    if output_path is not None:
        print(f"Wrote {output_path} and {get_sidecar_path(output_path)}")
    elif result.is_default:
        print(f"Cache: {get_cache_directory()}")
    else:
        print_warning("saledge.load ignores cached engines with these settings: pass -o")


def _format_result(result: "BuildResult") -> list[str]:
    engine, plain_ms, plugin_ms = result.engine, result.plain_ms, result.plugin_ms
    record = engine.build
    lines = [
        f"{engine.info.architecture}, {record.precision}, size {record.size}, "
        f"batch {record.batch}: {len(engine.plan) / 1e6:.1f} MB for {record.target}, "
        f"by {record.library} {record.library_version}"
    ]
    if plain_ms is None:
        return [*lines, "Not run here. It is validated against the CPU's output at load."]
    lines.append(f"It agrees with the CPU. The plain engine's network takes {plain_ms:.3f} ms.")
    if plugin_ms is not None:
        faster = "plugin" if plugin_ms < plain_ms else "plain"
        lines.append(
            f"The plugin engine agrees with it, and takes {plugin_ms:.3f} ms: "
            f"the {faster} engine is faster."
        )
    return lines
