"""The bundled RGB-D model, as users run it."""

import numpy as np
import pytest
import torch

import saledge
from saledge.core.model_file import find_model
from saledge.models.weights import load_model
from saledge.runtime.probe import create_probe_frame

FRAME = create_probe_frame()


@pytest.fixture(scope="module")
def rgbd():
    with saledge.load("hanet-lite", backend="cpu", size=160, threads=1) as loaded:
        yield loaded


def compute_max_difference(first, second):
    return np.abs(first.map.astype(int) - second.map).max()


def test_its_trunk_is_the_bundled_mcsnet_lite():
    trunk, whole = (
        load_model(find_model(n))[0].state_dict() for n in ("mcsnet-lite", "hanet-lite")
    )
    torch.testing.assert_close({name: whole[name] for name in trunk}, trunk, rtol=0, atol=0)


def test_depth_changes_the_map_and_invalid_depth_gives_the_trunks_map(rgbd):
    trunk_result = saledge.load(backend="cpu", size=160, threads=1)(FRAME.pixels)
    assert compute_max_difference(rgbd(FRAME.pixels, np.zeros_like(FRAME.depth)), trunk_result) <= 1
    assert compute_max_difference(rgbd(FRAME.pixels, FRAME.depth), trunk_result) > 50


def test_constant_depth_gives_the_trunks_map(rgbd):
    trunk_result = rgbd(FRAME.pixels, np.zeros_like(FRAME.depth))
    assert (
        compute_max_difference(rgbd(FRAME.pixels, np.full_like(FRAME.depth, 1500)), trunk_result)
        <= 1
    )


def test_the_unit_does_not_matter(rgbd):
    millimetres = rgbd(FRAME.pixels, FRAME.depth)
    for other in (FRAME.depth * np.uint16(5), FRAME.depth / np.float32(1000)):
        assert compute_max_difference(rgbd(FRAME.pixels, other), millimetres) <= 1


def test_the_polarity_does_not_matter(rgbd):
    near_is_dark = (FRAME.depth // 40).astype(np.uint8)
    near_is_bright = np.where(near_is_dark, 255 - near_is_dark, 0)
    assert (
        compute_max_difference(rgbd(FRAME.pixels, near_is_dark), rgbd(FRAME.pixels, near_is_bright))
        <= 1
    )


def test_a_near_patch_of_backdrop_is_not_salient(rgbd):
    depth = FRAME.depth.copy()
    depth[:60, 300:360] = 600
    mask = rgbd(FRAME.pixels, depth).mask()
    assert mask[100:150, 200:250].mean() > 0.9, "her face"
    assert mask[:40, 320:350].mean() < 0.1, "the backdrop"


def test_a_wall_gives_an_empty_mask(rgbd):
    wall = np.repeat(np.linspace(1500, 2500, 160).astype(np.uint16)[None], 120, 0)
    assert rgbd(np.full((120, 160, 3), 180, np.uint8), wall).mask().mean() < 0.01


def test_int8_needs_no_data_and_follows_fp32(rgbd):
    quantized = saledge.load("hanet-lite", backend="cpu", precision="int8", size=160, threads=1)
    difference = quantized(FRAME).map.astype(int) - rgbd(FRAME).map
    assert 0 < np.abs(difference).mean() / 255 < 0.03
