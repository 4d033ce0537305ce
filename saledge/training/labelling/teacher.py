"""The patch features of a frozen DINOv2, as distillation targets and for labelling.

Running it beside every step would cost more than the student, so each image's features are
computed once, reduced by PCA, and cached under the hash of the image's file. Augmentation warps
them with the image.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saledge.compiler import cache
from saledge.core.errors import InputError, ModelError
from saledge.core.files import stage_atomic_write
from saledge.media.frame import as_frame, prepare_image
from saledge.media.image.reading import wrap_read_errors
from saledge.models.colour import ColourCues
from saledge.training.recipe import Recipe

INPUT_SIZE = 224
CHANNELS = 128
BATCH_SIZE = 8
BATCHES_FOR_PCA = 32

ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Shows progress over some items, under a description."""


class FeatureCache:
    """One `.npy` file of features per image."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self.grid, _, self.channels = np.load(files[0]).shape

    def read(self, indices: Iterable[int]) -> Tensor:
        """float32 (N, channels, grid, grid)."""
        stacked = np.stack([np.load(self.files[index]) for index in indices])
        return torch.from_numpy(stacked).permute(0, 3, 1, 2).float()


def warp_planes(planes: Tensor, view: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """(N, C, H, W) through (N, 2, 3) views -> (N, C, side, side), and where that is in bounds."""
    with torch.autocast(planes.device.type, enabled=False):
        grid = F.affine_grid(view, [len(view), 1, side, side], align_corners=False)
        return F.grid_sample(planes, grid, "bilinear", "border", False), (grid.abs() <= 1).all(-1)


class DinoTeacher:
    """`basis` is the set of images that the PCA is fitted to."""

    def __init__(self, name: str, basis: Sequence[Path], autocast: torch.autocast) -> None:
        self._name, self._autocast = name, autocast
        batches = _split_into_batches(basis)
        self._basis = batches[:: max(1, len(batches) // BATCHES_FOR_PCA)]
        key = repr(
            [name, INPUT_SIZE, CHANNELS, [_hash_file(p) for batch in self._basis for p in batch]]
        )
        self.directory = cache.get_cache_directory() / "teacher" / _hash_bytes(key.encode())

    def compute_features(self, images: Sequence[Path], track: ProgressTracker) -> FeatureCache:
        files = {image: self.directory / f"{_hash_file(image)}.npy" for image in images}
        if missing := [image for image, file in files.items() if not file.exists()]:
            for batch in track(_split_into_batches(missing), "teacher's features"):
                mean, axes = self._pca[:, 0], self._pca[:, 1:]
                reduced = ((self._compute_tokens(batch) - mean) @ axes).half().numpy()
                for image, features in zip(batch, reduced, strict=True):
                    _save_array(files[image], features)
        return FeatureCache([files[image] for image in images])

    @functools.cached_property
    def _pca(self) -> Tensor:
        """The mean, then the axes, as columns."""
        path = self.directory / "pca.npy"
        if not path.exists():
            tokens = torch.cat([self._compute_tokens(batch) for batch in self._basis]).flatten(0, 2)
            axes = torch.linalg.eigh(torch.cov(tokens.T)).eigenvectors[:, -CHANNELS:]
            _save_array(path, torch.column_stack([tokens.mean(0), axes]).numpy())
        return torch.from_numpy(np.load(path))

    @functools.cached_property
    def _model(self) -> Any:
        from transformers import AutoModel

        try:
            model = AutoModel.from_pretrained(self._name, use_safetensors=True)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ModelError(f"cannot load the teacher {self._name}: {reason}") from error
        return model.eval().to(self._autocast.device)

    @torch.no_grad()
    def _compute_tokens(self, images: Sequence[Path]) -> Tensor:
        model = self._model
        squares = np.stack([prepare_image(as_frame(image), INPUT_SIZE) for image in images])
        rgb = ColourCues()(torch.from_numpy(squares))[:, :3].to(self._autocast.device)
        with self._autocast:
            tokens: Tensor = model(rgb).last_hidden_state
        grid = INPUT_SIZE // model.config.patch_size
        return tokens[:, -grid * grid :].unflatten(1, (grid, grid)).float().cpu()


def create_teacher(recipe: Recipe, basis: Sequence[Path], autocast: torch.autocast) -> DinoTeacher:
    if recipe.teacher is None:
        raise InputError("the recipe names no teacher: add a [teacher] table")
    return DinoTeacher(recipe.teacher.model, basis, autocast)


def _split_into_batches(images: Sequence[Path]) -> list[Sequence[Path]]:
    return [images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE)]


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with wrap_read_errors(path):
        return _hash_bytes(path.read_bytes())


def _save_array(path: Path, array: NDArray[Any]) -> None:
    with stage_atomic_write(path) as temporary_path:
        np.save(temporary_path, array)
