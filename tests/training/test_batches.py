from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from saledge.media.datasets import Sample, find_samples
from saledge.media.image.reading import ORIENTATION_TAG, apply_orientation, decode_image
from saledge.training.augmentation.camera import degrade_image
from saledge.training.augmentation.examples import (
    LabelledImage,
    create_empty_example,
    create_reframed_example,
    read_labelled_image,
)
from saledge.training.batches import BatchDataset, split_samples
from saledge.training.labelling.depth_estimates import convert_to_depth_image
from saledge.training.recipe import Recipe

RECIPE = Recipe("mcsnet-lite", ((32,), (64,)), epochs=2, batch_size=4)


def create_disc_image(height=90, width=120):
    mask = cv2.circle(np.zeros((height, width), np.uint8), (width // 3, height // 2), 25, 255, -1)
    return LabelledImage(np.dstack([mask] * 3), mask, np.where(mask, 500, 2000).astype(np.uint16))


@pytest.mark.parametrize("seed", range(40))
def test_image_mask_depth_and_view_stay_aligned(seed):
    photo = create_disc_image() if seed % 2 else create_disc_image()._replace(depth=None)
    image, mask, depth, view = create_reframed_example(
        photo, 64, np.random.default_rng(seed), 0.4, 0.5
    )
    grid = F.affine_grid(torch.from_numpy(view)[None], [1, 1, 64, 64], align_corners=False)
    source = torch.from_numpy(photo.mask)[None, None].float()
    actual = F.grid_sample(source, grid, align_corners=False)[0, 0].numpy()
    assert np.abs(actual - mask).mean() < 2
    assert np.array_equal(image[..., 0][mask > 0], mask[mask > 0])
    if photo.depth is not None:
        assert depth[1].all(), "holes around the photo would show where the object is"
        assert np.mean((depth[0] < 0) != (mask > 127)) < 0.02


@pytest.mark.parametrize("orientation", range(1, 9))
def test_depth_stays_aligned_under_exif_orientation(orientation, tmp_path):
    image, mask, depth = create_disc_image()
    image[:20], mask[:20], depth[:20] = 255, 255, 500
    sample = Sample("a", *(tmp_path / f"{kind}.png" for kind in ("image", "mask", "depth")))
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    Image.fromarray(image).save(sample.image, exif=exif)
    Image.fromarray(apply_orientation(mask, orientation)).save(sample.mask)
    Image.fromarray(depth).save(sample.depth)
    labelled = read_labelled_image(sample)
    assert np.array_equal(labelled.image[..., 0], labelled.mask)
    assert np.array_equal(labelled.depth == 500, labelled.mask > 0)

    Image.fromarray(
        convert_to_depth_image(-labelled.mask.astype(np.float32) / 255, decode_image(sample.image))
    ).save(sample.depth)
    assert np.mean((read_labelled_image(sample).depth < 128) == (labelled.mask > 0)) > 0.97


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (90, 120)])
def test_any_photo_gives_empty_scenes_and_camera_faults(shape):
    photo = create_disc_image(*shape)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        example = create_empty_example(photo, 32, rng)
        assert not example.mask.any()
        for image in (example.image, create_reframed_example(photo, 32, rng, 0.4, 0.5).image):
            degraded = degrade_image(image, rng, 0.2)
            assert (degraded.shape, degraded.dtype) == ((32, 32, 3), np.uint8)


@pytest.mark.parametrize("least_crop", [0.45, 0.9])
def test_the_smallest_crop_is_least_crop(labelled_directory, least_crop):
    recipe = replace(RECIPE, least_crop=least_crop, inset_share=0, empty_share=0, batch_size=60)
    views = BatchDataset(find_samples(labelled_directory), range(12), recipe)[0].view
    assert least_crop - 0.02 < views.diagonal(dim1=1, dim2=2).abs().min() < least_crop + 0.05


def test_validation_images_are_never_trained_on(labelled_directory):
    samples = find_samples(labelled_directory)
    training, validation = split_samples(samples, 0.25)
    assert len(validation) == 3
    batches = BatchDataset(samples, training, RECIPE)
    actual = {index for step in range(len(batches)) for index in batches[step].sample.tolist()}
    assert actual == set(range(12)) - set(validation)


def test_sizes_follow_the_phases_and_processes_share_a_batch(labelled_directory):
    samples = find_samples(labelled_directory)
    whole = BatchDataset(samples, range(12), RECIPE, cache_bytes=10**6)
    assert [whole[step].image.shape[1] for step in range(6)] == [32, 32, 32, 64, 64, 64]
    second_of_two = BatchDataset(samples, range(12), RECIPE, shard=(1, 2))
    assert torch.equal(second_of_two[4].image, whole[4].image[1::2])
    reseeded = BatchDataset(samples, range(12), replace(RECIPE, seed=1))
    assert not torch.equal(reseeded[4].image, whole[4].image)


def test_a_seamless_scene_continues_the_background_and_never_repeats_the_object():
    photo = create_disc_image()._replace(depth=None)
    photo.image[photo.mask == 0] = (20, 120, 60)
    for seed in range(20):
        image, mask, *_ = create_reframed_example(photo, 96, np.random.default_rng(seed), 1, 1)
        assert 0.03 < np.mean(mask > 127) < 0.17
        assert np.abs(image[mask == 0].astype(int) - (20, 120, 60)).max() < 8
