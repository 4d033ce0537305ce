"""The split of a labelled set, and its batches.

A batch depends only on the seed and the step's number, so a resumed run gets the same batches
as an uninterrupted one.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from saledge.core.errors import InputError
from saledge.media.datasets import Sample, find_samples
from saledge.training.augmentation.camera import corrupt_lighting, degrade_image
from saledge.training.augmentation.depth_faults import degrade_depth
from saledge.training.augmentation.examples import (
    Example,
    LabelledImage,
    create_empty_example,
    create_reframed_example,
    create_whole_example,
    read_labelled_image,
)
from saledge.training.recipe import Recipe


class Batch(NamedTuple):
    """`Example`'s fields, stacked, and each example's sample index."""

    image: Tensor
    mask: Tensor
    depth: Tensor
    view: Tensor
    sample: Tensor


def read_samples(directory: Path, recipe: Recipe, needs_depth: bool) -> list[Sample]:
    all_samples = find_samples(directory, with_depth=needs_depth)
    samples = [sample for sample in all_samples if sample.name not in recipe.exclude]
    if len(samples) < 3:
        raise InputError(
            f"{directory} has {len(samples)} labelled images; training needs at least 3"
        )
    if needs_depth and samples[0].depth is None:
        raise InputError(
            f"{recipe.architecture} needs depth, and {directory} has no depths/ directory"
        )
    return samples


def split_samples(samples: Sequence[Sample], share: float) -> tuple[list[int], list[int]]:
    """Indices for training and for validation. The names alone decide, never the seed."""
    order = sorted(
        range(len(samples)), key=lambda i: hashlib.sha256(samples[i].name.encode()).digest()
    )
    validation_count = min(max(1, round(share * len(order))), len(order) - 2)
    return order[validation_count:], order[:validation_count]


class BatchDataset(Dataset[Batch]):
    """Step number -> this process's shard of that step's batch. `shard` is (rank, world size)."""

    def __init__(
        self,
        samples: Sequence[Sample],
        indices: Sequence[int],
        recipe: Recipe,
        cache_bytes: int = 0,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        self.samples, self.indices, self.recipe, self.shard = samples, indices, recipe, shard
        self.steps_per_epoch = -(-len(indices) // recipe.batch_size)
        self._cache: dict[int, LabelledImage] = {}
        self._free_cache_bytes = cache_bytes

    def __len__(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs

    def __getitem__(self, step: int) -> Batch:
        recipe = self.recipe
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        order = np.random.default_rng([recipe.seed, 0, epoch]).permutation(self.indices)
        phase = recipe.train_sizes[step * len(recipe.train_sizes) // len(self)]
        size = int(np.random.default_rng([recipe.seed, 1, step]).choice(phase))
        rank, world_size = self.shard
        positions = batch_index * recipe.batch_size + np.arange(rank, recipe.batch_size, world_size)
        sample_indices = order.take(positions, mode="wrap")
        examples = [
            self._create_example(
                int(index), size, np.random.default_rng([recipe.seed, 2, epoch, position])
            )
            for index, position in zip(sample_indices, positions.tolist(), strict=True)
        ]
        stacked = [np.stack(field) for field in zip(*examples, strict=True)]
        return Batch(*map(torch.from_numpy, [*stacked, sample_indices]))

    def _create_example(self, index: int, size: int, rng: np.random.Generator) -> Example:
        reframe = partial(
            create_reframed_example,
            inset_share=self.recipe.inset_share,
            seamless_share=self.recipe.seamless_share,
            least_crop=self.recipe.least_crop,
        )
        create_framed_example = reframe if self.recipe.reframe else create_whole_example
        create_example = (
            create_empty_example
            if rng.random() < self.recipe.empty_share
            else create_framed_example
        )
        example = create_example(self.read_image(index), size, rng)
        if not self.recipe.camera_faults:
            return example
        image, mask, depth, view = example
        image = degrade_image(image, rng, self.recipe.grey_share)
        if rng.random() < self.recipe.murky_share:
            image = corrupt_lighting(image, rng)
        return Example(image, mask, degrade_depth(depth, mask, rng) if len(depth) else depth, view)

    def read_image(self, index: int) -> LabelledImage:
        read_image = self._cache.get(index) or read_labelled_image(self.samples[index])
        size = sum(array.nbytes for array in read_image if array is not None)
        if index not in self._cache and size <= self._free_cache_bytes:
            self._cache[index] = read_image
            self._free_cache_bytes -= size
        return read_image
