"""A model file's metadata, its migrations, and the names of its tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from saledge.core.errors import InputError, ModelError
from saledge.core.versioned import FileFormat, Table

METADATA_KEY = "saledge"

IMAGE = "image"
"""Input: uint8 (batch, height, width, 3) RGB, already stretched to the network's square."""
DEPTH = "depth"
"""Input of RGB-D models: float32 (batch, 2, height, width), standardised depth and validity."""
CUES = "cues"
"""Where the GPU path cuts the graph: float32 (batch, 6, height, width) normalised RGB + SVL."""
SALIENCY = "saliency"
"""Output: float32 (batch, 1, height, width) probabilities."""
UNUSED_SUFFIX = ".unused"
"""Ends the output of the Identity node that reads a weight which only training uses."""
DIMENSIONS = ("batch", "height", "width")


def _migrate_model_to_v2(table: Table) -> Table:
    """Version 2 states what version 1 could leave implicit, and drops the unused normalisation."""
    table = {key: value for key, value in table.items() if key not in ("mean", "std")}
    if table["architecture"] == "hanet-lite":
        table["config"] = {"branch": "features"} | table["config"]
    return table | {"provenance": _migrate_provenance_to_v2(table.get("provenance", {}))}


def _migrate_provenance_to_v2(provenance: Table) -> Table:
    """Add the recipe keys that a run predates, with the values that it was trained with.

    `implied_settings` lists those keys, so that a resumed run keeps their values.
    """
    if "parent" in provenance:
        provenance = provenance | {"parent": _migrate_provenance_to_v2(provenance["parent"])}
    if "recipe" not in provenance:
        return provenance
    original_values = {
        "temperature": 1.0,
        "seamless_share": 0.0,
        "murky_share": 0.0,
        "extra_repeats": 1,
        "doubt": 0.0,
        "least_crop": 0.68,
    }
    recipe = provenance["recipe"]
    implied = {key: value for key, value in original_values.items() if key not in recipe}
    if not implied:
        return provenance
    return provenance | {"recipe": recipe | implied, "implied_settings": list(implied)}


MODEL_FORMAT = FileFormat(
    "has no saledge metadata: make it with `saledge train` or `export`",
    error_type=ModelError,
    migrations=(_migrate_model_to_v2,),
)


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    config: dict[str, Any]
    inputs: tuple[str, ...]
    sizes: tuple[int, ...]
    default_size: int
    provenance: dict[str, Any] = field(default_factory=dict)
    resize: str = "supersampled-bilinear-stretch"
    format_version: int = MODEL_FORMAT.version

    @property
    def needs_depth(self) -> bool:
        return DEPTH in self.inputs

    def pick_size(self, size: int | None) -> int:
        """The network's input size: `size` if the model lists it, or the default for None."""
        if size is None:
            return self.default_size
        if not isinstance(size, Real) or size not in self.sizes:
            listed = ", ".join(map(str, self.sizes))
            raise InputError(f"{self.architecture} has no size {size!r}: choose one of {listed}")
        return int(size)

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(MODEL_FORMAT.to_table(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: str) -> "ModelInfo":
        """Parse the metadata of an ONNX file or a checkpoint. `source` names the file in errors."""
        try:
            table = json.loads(metadata[METADATA_KEY])
        except (KeyError, ValueError):
            table = None
        return MODEL_FORMAT.parse_record(cls, table, source)
