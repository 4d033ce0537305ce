"""A run's resolved recipe, its initial model, and the metadata of its checkpoints."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from saledge.core.errors import InputError, ModelError
from saledge.core.model_file import find_model
from saledge.core.model_info import DEPTH, IMAGE, ModelInfo
from saledge.media.datasets import Sample
from saledge.models.base import SaliencyModel
from saledge.models.registry import create_model, get_model_type
from saledge.models.weights import load_model, read_model_info
from saledge.training.recipe import Recipe

Provenance = dict[str, Any]
INHERITED_KEYS = ("parent", "implied_settings")
HUB_NAME = re.compile(r"[\w-]+/[\w-]+")


def resolve_recipe(recipe: Recipe, last_checkpoint: Path) -> Recipe:
    """Select the recipe's variant, and fill in the sizes that it inherits.

    Both follow `last_checkpoint` if it exists, and otherwise the model in `start_from`.
    """
    is_resuming = last_checkpoint.exists()
    path = last_checkpoint if is_resuming else recipe.start_from and _find_parent(recipe.start_from)
    if not path:
        return recipe.select_variant(recipe.architecture)
    info = read_model_info(path)
    recipe = recipe.select_variant(info.architecture)
    # A run that predates a recipe key keeps the value that it was trained with.
    implied_keys = info.provenance.get("implied_settings", ()) if is_resuming else ()
    return replace(
        recipe,
        sizes=recipe.sizes or info.sizes,
        default_size=recipe.default_size or info.default_size,
        **{key: info.provenance["recipe"][key] for key in implied_keys},
    )


def _find_parent(start_from: str) -> Path:
    is_checkpoint = start_from.lower().endswith(".safetensors")
    return Path(start_from) if is_checkpoint else find_model(start_from)


def load_initial_model(recipe: Recipe, last_checkpoint: Path) -> tuple[SaliencyModel, Provenance]:
    """The model, and the provenance entries that it inherits, such as `parent`.

    A run that has a `last_checkpoint` reads no other file, so `start_from` may have been deleted.
    """
    if last_checkpoint.exists():
        model, stored = load_model(last_checkpoint)
        return model, {
            key: stored.provenance[key] for key in INHERITED_KEYS if key in stored.provenance
        }
    if recipe.start_from:
        path = _find_parent(recipe.start_from)
        model, parent = load_model(path)
        if not issubclass(get_model_type(recipe.architecture), type(model)):
            raise InputError(
                f"{path} is a {parent.architecture}, and the recipe is for {recipe.architecture}"
            )
        expected = create_model(recipe.architecture, parent.config | recipe.config)
        for key, value in asdict(model.config).items():
            if getattr(expected.config, key) != value:
                raise InputError(
                    f"the recipe's config differs from that of {path} in {key}: "
                    f"{getattr(expected.config, key)!r}, not {value!r}; "
                    "use a recipe that does not set it, such as fine-tune or fine-tune-rgbd"
                )
        expected.load_state_dict(model.state_dict(), strict=False)  # It may have more modules.
        return expected.eval(), {"parent": parent.provenance}
    model = create_model(recipe.architecture, recipe.config)
    if recipe.pretrained:
        try:
            model.load_pretrained(recipe.pretrained)
        except (OSError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"cannot load the backbone {recipe.pretrained}: {reason}") from error
    return model, {}


def create_model_info(
    model: SaliencyModel, recipe: Recipe, samples: Sequence[Sample], inherited: Provenance
) -> ModelInfo:
    if recipe.sizes is None or recipe.default_size is None:
        raise InputError(
            "a recipe without start_from requires sizes and default_size, "
            f"got sizes={recipe.sizes} and default_size={recipe.default_size}"
        )
    names = "\n".join(sample.name for sample in samples).encode(errors="replace")
    teacher = recipe.teacher and replace(
        recipe.teacher, model=_redact_directory(recipe.teacher.model)
    )
    start_from = recipe.start_from and _redact_directory(recipe.start_from)
    redacted = replace(recipe, start_from=start_from, teacher=teacher)
    provenance: Provenance = {
        "recipe": asdict(redacted),
        "data": {"images": len(samples), "names_sha256": hashlib.sha256(names).hexdigest()},
        **inherited,
    }
    inputs = (IMAGE, DEPTH) if model.needs_depth else (IMAGE,)
    config = asdict(model.config)
    return ModelInfo(
        recipe.architecture, config, inputs, recipe.sizes, recipe.default_size, provenance
    )


def _redact_directory(name: str) -> str:
    """Model files are distributed, so their metadata must not contain local paths."""
    return name if HUB_NAME.fullmatch(name) and not Path(name).is_dir() else Path(name).name
