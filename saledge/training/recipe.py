"""A training run's settings, read from a TOML file."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from saledge.calibration.recipe import CalibrationRecipe
from saledge.core.errors import InputError
from saledge.core.settings import parse_table, parse_value, read_table, read_text, require_fields

BUNDLED = Path(__file__).parent / "recipes"
SHARED_KEYS = ("architecture", "start_from", "epochs", "seed", "variants")
"""Keys that a variant cannot replace: the command line sets them, or they select the variant."""


def _are_valid_sizes(sizes: tuple[int, ...]) -> bool:
    return bool(sizes) and all(size > 0 and size % 32 == 0 for size in sizes)


CONSTRAINTS: tuple[tuple[tuple[str, ...], Callable[[Any], Any], str], ...] = (
    (("sizes",), _are_valid_sizes, "a non-empty list of multiples of 32"),
    (
        ("train_sizes",),
        lambda phases: phases and all(map(_are_valid_sizes, phases)),
        "non-empty lists of multiples of 32",
    ),
    (("epochs", "extra_repeats", "halve_after", "stop_after"), lambda x: x >= 1, "at least 1"),
    (("batch_size",), lambda x: x >= 2, "at least 2"),
    (("learning_rate", "backbone_learning_rate", "temperature"), lambda x: x > 0, "above 0"),
    (("weight_decay", "seed"), lambda x: x >= 0, "at least 0"),
    (("loss_weights",), lambda weights: all(x >= 0 for x in weights.values()), "at least 0"),
    (("validation_share",), lambda x: 0 < x < 1, "in (0, 1)"),
    (
        ("empty_share", "inset_share", "grey_share", "average_decay"),
        lambda x: 0 <= x < 1,
        "in [0, 1)",
    ),
    (("seamless_share", "murky_share"), lambda x: 0 <= x <= 1, "in [0, 1]"),
    (("least_crop", "layer_decay"), lambda x: 0 < x <= 1, "in (0, 1]"),
    (("doubt",), lambda x: 0 <= x < 0.5, "in [0, 0.5)"),
)


@dataclass(frozen=True)
class Teacher:
    model: str
    """A DINOv2 model, by its Hugging Face name or directory."""
    taps: tuple[str, ...]
    """The student's modules from whose outputs the teacher's features are predicted."""
    weight: float = 1.0


@dataclass(frozen=True)
class Recipe:
    architecture: str
    train_sizes: tuple[tuple[int, ...], ...]
    """Equal phases of the run. Each step draws its input size from its phase's list."""
    epochs: int
    sizes: tuple[int, ...] | None = None
    """The input sizes that the exported model lists. None inherits those of `start_from`."""
    default_size: int | None = None
    """None inherits that of `start_from`."""
    config: dict[str, Any] = field(default_factory=dict)
    pretrained: str | None = None
    """Weights for the backbone: a timm name, or for mcsnet-vit a DINOv2 name or directory."""
    start_from: str | None = None
    """A model to fine-tune: a bundled name, an ONNX file or a checkpoint."""
    frozen: tuple[str, ...] = ()
    """Glob patterns of modules that keep their weights and statistics."""
    batch_size: int = 16
    learning_rate: float = 2e-3
    backbone_learning_rate: float | None = None
    layer_decay: float = 1.0
    """Each transformer block's learning rate is this times that of the block after it."""
    weight_decay: float = 0.05
    average_decay: float = 0.999
    """Of the running average of the weights, which is what is validated and exported."""
    halve_after: int | None = None
    """In place of a cosine: halve the rate after this many epochs without a new best."""
    stop_after: int | None = None
    """End the run after this many epochs without a new best."""
    loss: str = "structure"
    loss_weights: dict[str, float] = field(default_factory=dict)
    temperature: float = 1.0
    """The loss sees the logits divided by this. Above 1, the model's maps are closer to binary."""
    doubt: float = 0
    """Mask values within this of 0.5 are ignored, and the rest are binarised. 0 disables it."""
    reframe: bool = True
    """Crop, inset and mirror at random. False stretches each whole photo."""
    least_crop: float = 0.68
    """The smallest share of each side that a crop keeps."""
    camera_faults: bool = True
    inset_share: float = 0.12
    """The share of reframed photos without depth that are set off centre in a wider scene."""
    seamless_share: float = 0.7
    """The share of those scenes that continue the photo's own background."""
    grey_share: float = 0.09
    """The share of examples that `camera_faults` turns grey."""
    murky_share: float = 0
    """The share that gets corrupted lighting or a reflection, so that a model must use depth."""
    empty_share: float = 0.06
    """The share of examples that are scenes with nothing salient."""
    teacher: Teacher | None = None
    quantize: CalibrationRecipe | None = None
    """Fine-tune with INT8 simulated, under a calibration with these settings."""
    validation_share: float = 0.1
    extra_repeats: int = 1
    """How often an epoch shows each image of the `extra` sets."""
    exclude: tuple[str, ...] = ()
    """Names of images to leave out. `load_recipe` adds those in the files of `exclude_from`."""
    data_terms: str = ""
    """Where the data came from and under what terms. It is copied into the model file."""
    seed: int = 0
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By architecture, the keys that replace these when `start_from` is of that architecture."""

    def __post_init__(self) -> None:
        for keys, is_valid, requirement in CONSTRAINTS:
            require_fields(self, keys, is_valid, requirement, "the recipe")
        if sizes := self.sizes:
            requirement = f"one of sizes {list(sizes)}"
            require_fields(self, ["default_size"], sizes.__contains__, requirement, "the recipe")
        if self.quantize and not self.start_from:
            raise InputError(
                f"the recipe's [quantize] requires a model in start_from, got {self.start_from!r}"
            )
        for architecture, variant in self.variants.items():
            if keys_set := [key for key in SHARED_KEYS if key in variant]:
                raise InputError(
                    f"the recipe's variants.{architecture} must not set {', '.join(keys_set)}"
                )
            self.select_variant(architecture)

    def select_variant(self, architecture: str) -> "Recipe":
        """The recipe for a starting model of `architecture`, with no `variants` left in it."""
        table: dict[str, Any] = asdict(self) | {"variants": {}}
        if architecture in self.variants:
            table |= self.variants[architecture] | {"architecture": architecture}
        return parse_table(Recipe, table, f"the recipe's variants.{architecture}")


def load_recipe(name: str) -> Recipe:
    """A bundled recipe by its name, or a file by its path."""
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.toml"))}
    path = bundled.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"no recipe {name}: give a TOML file, or one of {', '.join(bundled)}")
    table = read_table(path)
    if "exclude_from" in table:
        names, file_names = (
            parse_value(tuple[str, ...], table.pop(key, ()), f"{path}: {key}")
            for key in ("exclude", "exclude_from")
        )
        table["exclude"] = sum((_read_exclusion_list(x, path.parent) for x in file_names), names)
    return parse_table(Recipe, table, str(path))


def _read_exclusion_list(file_name: str, recipe_directory: Path) -> tuple[str, ...]:
    """The image names, one per line, in a file beside the recipe or else in a bundled one."""
    path = recipe_directory / file_name
    if not path.exists() and (BUNDLED / file_name).is_file():
        path = BUNDLED / file_name
    return tuple(line for line in read_text(path).splitlines() if line and line[0] != "#")
