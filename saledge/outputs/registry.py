"""The registry of output kinds. Each kind serves images and video."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from saledge.core.errors import InputError, OutputError

if TYPE_CHECKING:
    from saledge.detection.saliency import Saliency
    from saledge.media.effects import Background

Content = Literal["grey", "colour", "alpha", "json"]
RenderFunction = Callable[["Saliency", "RenderOptions"], Any]

DEFAULT_KIND = "map"
DEFAULT_THRESHOLD = 0.5
DEFAULT_BACKGROUND = "#00ff00"
PIXEL_FORMATS = {"grey": ("gray",), "colour": ("bgr", "i420"), "alpha": ("bgra",)}
"""The pixel formats that the sinks accept for each content type."""


@dataclass(frozen=True)
class RenderOptions:
    threshold: float = DEFAULT_THRESHOLD
    background: "Background | None" = None
    """Set only for a kind with `uses_background`."""


@dataclass(frozen=True)
class OutputKind:
    """How one result is converted to an image, a video frame or a JSON record."""

    content: Content
    """Selects the sink, the valid file suffixes and the codec."""
    render: RenderFunction
    """Returns a dict of fields for "json", else a `Frame` in one of `PIXEL_FORMATS[content]`.

    The sink takes ownership of the frame's pixels. Images are rendered on several threads.
    """
    uses_background: bool = False
    """Whether it takes `background`. If so, the output does not keep the source's alpha."""


def _import_lazily(name: str) -> RenderFunction:
    """Defer importing `module:function`, so that listing the kinds does not load OpenCV."""
    return lambda result, options: resolve_name(f"saledge.outputs.{name}")(result, options)


OUTPUT_KINDS = {
    "map": OutputKind("grey", _import_lazily("renderers:render_map")),
    "mask": OutputKind("grey", _import_lazily("renderers:render_mask")),
    "cutout": OutputKind("alpha", _import_lazily("renderers:render_cutout")),
    "overlay": OutputKind("colour", _import_lazily("renderers:render_overlay")),
    "blur": OutputKind("colour", _import_lazily("renderers:render_blur")),
    "replace": OutputKind("colour", _import_lazily("renderers:render_replacement"), True),
    "json": OutputKind("json", _import_lazily("renderers:render_objects")),
}


def register_output_kind(name: str, kind: OutputKind) -> None:
    """Make `name` a valid `kind` for `write_outputs` in this process."""
    if name in OUTPUT_KINDS:
        raise InputError(f"name must be unused, got the registered output kind {name!r}")
    if kind.content not in (*PIXEL_FORMATS, "json"):
        raise InputError(
            f"content must be one of {', '.join(PIXEL_FORMATS)}, json, got {kind.content!r}"
        )
    OUTPUT_KINDS[name] = kind


def get_output_kind(name: str) -> OutputKind:
    if name not in OUTPUT_KINDS:
        raise InputError(f"kind must be one of {', '.join(OUTPUT_KINDS)}, got {name!r}")
    return OUTPUT_KINDS[name]


@dataclass(frozen=True)
class Renderer:
    """An output kind bound to its options."""

    name: str
    kind: OutputKind
    options: RenderOptions

    def render(self, result: "Saliency") -> Any:
        output = self.kind.render(result, self.options)
        expected = PIXEL_FORMATS.get(self.kind.content, ("dict",))
        actual = getattr(output, "pixel_format", type(output).__name__)
        if actual not in expected:
            description = "a dict" if "dict" in expected else f"a {' or '.join(expected)} Frame"
            raise OutputError(f"output kind {self.name!r} must render {description}, got {actual}")
        return output
