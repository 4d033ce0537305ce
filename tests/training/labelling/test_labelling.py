import itertools
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from saledge.core.model_file import find_model
from saledge.media.datasets import find_samples, read_mask
from saledge.models.weights import load_model
from saledge.training import loop
from saledge.training.augmentation.examples import read_labelled_image
from saledge.training.labelling.dataset_writer import TEMPORARY_PREFIX
from saledge.training.labelling.depth_estimates import SEED_STEP, sharpen_depth
from saledge.training.labelling.masks import write_mask
from saledge.training.recipe import load_recipe


@pytest.fixture
def recipe(teacher, tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(f"""
        architecture = "mcsnet-lite"
        sizes = [64]
        default_size = 64
        train_sizes = [[64]]
        epochs = 1
        batch_size = 4
        exclude = ["03"]
        extra_repeats = 2
        teacher = {{ model = '{teacher}', taps = ["context"] }}
    """)
    return path


@pytest.fixture
def run_label(cli, recipe, labelled_directory, tmp_path):
    def run(footage, epochs=1):
        options = ["--recipe", recipe, "--size", 160, "--backend", "cpu", "--epochs", epochs]
        return cli("label", footage, "--data", labelled_directory, "-o", tmp_path / "out", *options)

    return run


def test_photos_get_soft_masks_that_can_be_trained_on(
    run_label, cli, recipe, labelled_directory, tmp_path
):
    finished = run_label(labelled_directory / "DUTS-TR-Image", epochs=30)
    assert "11 model-labelled images" in finished.out
    assert "on held-out images" in finished.err
    for sample in find_samples(tmp_path / "out"):
        soft = read_labelled_image(sample).mask
        expected = read_mask(labelled_directory / "DUTS-TR-Mask" / sample.mask.name)
        assert len(np.unique(soft)) > 10
        assert ((soft > 127) & expected).sum() / ((soft > 127) | expected).sum() > 0.6

    sets = ["--data", labelled_directory, "--extra", tmp_path / "out"]
    assert cli("train", recipe, *sets, "-o", tmp_path / "run").status == 0
    provenance = load_model(tmp_path / "run" / "best.safetensors")[1].provenance
    assert (provenance["data"]["images"], provenance["steps"]) == (22, 8)


def test_a_video_gives_two_frames_a_second(run_label, photo, tmp_path):
    clip = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(clip), cv2.VideoWriter.fourcc(*"MJPG"), 8, photo.shape[1::-1])
    for _ in range(10):
        writer.write(photo)
    writer.release()
    assert run_label(clip).status == 0
    samples = find_samples(tmp_path / "out")
    assert [int(sample.name) for sample in samples] == [0, 4, 8]
    assert cv2.absdiff(cv2.imread(str(samples[0].image)), photo).mean() < 8


def test_a_damaged_photo_is_reported_and_no_output_remains(run_label, photo_path, tmp_path):
    (tmp_path / "in").mkdir()
    shutil.copy(photo_path, tmp_path / "in")
    (tmp_path / "in" / "torn.jpg").write_bytes(b"no picture")
    finished = run_label(tmp_path / "in")
    assert finished.status == 1 and str(tmp_path / "in" / "torn.jpg") in finished.err
    assert not list((tmp_path / "out").iterdir())


def test_a_non_empty_output_directory_is_rejected(run_label, labelled_directory, tmp_path):
    shutil.copytree(labelled_directory, tmp_path / "out")
    assert "not empty" in run_label(labelled_directory / "DUTS-TR-Image").err


def test_a_stale_temporary_directory_is_removed(run_label, labelled_directory, tmp_path):
    (tmp_path / "out" / f"{TEMPORARY_PREFIX}abc" / "images").mkdir(parents=True)
    assert run_label(labelled_directory / "DUTS-TR-Image").status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["images", "masks"]


def test_an_rgbd_model_is_rejected(cli, labelled_directory, rgbd_pairs, tmp_path):
    options = ["--data", labelled_directory, "-o", tmp_path / "out", "--model", "hanet-lite"]
    assert "takes an RGB model" in cli("label", rgbd_pairs, *options).err


@pytest.mark.parametrize("top", [6, 90])
def test_a_low_probability_label_is_an_empty_mask(top, tmp_path):
    write_mask(tmp_path / "a.png", np.linspace(0, top, 64).astype(np.uint8).reshape(8, 8))
    assert not read_mask(tmp_path / "a.png").any()


def test_pairs_keep_their_depth(run_label, rgbd_pairs, tmp_path):
    assert "11 model-labelled images" in run_label(rgbd_pairs).out
    for sample in find_samples(tmp_path / "out"):
        assert sample.depth.read_bytes() == (rgbd_pairs / "depths" / sample.depth.name).read_bytes()


def test_estimated_depth_follows_the_sensor_and_trains_a_depth_branch(
    cli, recipe, labelled_directory, rgbd_pairs, tmp_path
):
    options = ["--pairs", rgbd_pairs, "-o", tmp_path / "out", "--recipe", recipe]
    finished = cli("add-depth", labelled_directory, *options)
    assert "11 images with estimated depth" in finished.out and "correlation" in finished.err
    for _, mask, depth in map(read_labelled_image, find_samples(tmp_path / "out")):
        assert depth.min() > 0
        assert depth[mask > 0].mean() < depth[mask == 0].mean() - 30

    branch = replace(load_recipe("hanet-lite"), epochs=1, batch_size=4, train_sizes=((64,),))
    trained = load_model(loop.train_model(branch, tmp_path / "out", tmp_path / "run"))[0]
    trunk = load_model(find_model("mcsnet-lite"))[0].state_dict()
    assert trained.needs_depth
    assert all(trained.state_dict()[name].equal(weight) for name, weight in trunk.items())


def test_pairs_without_depth_are_rejected(cli, recipe, labelled_directory, tmp_path):
    options = ["--pairs", labelled_directory, "-o", tmp_path / "out", "--recipe", recipe]
    assert "needs images/ and depths/" in cli("add-depth", labelled_directory, *options).err


def test_sharpening_puts_a_blurred_step_at_the_photos_edge():
    disc = cv2.circle(np.zeros((120, 160), np.uint8), (70, 60), 35, 255, -1)
    true = np.where(disc, 60, 200).astype(np.uint8)
    blurred = cv2.GaussianBlur(true, (0, 0), 6)
    sharp = sharpen_depth(blurred, np.dstack([disc] * 3))
    assert cv2.absdiff(sharp, true).mean() < 0.4 * cv2.absdiff(blurred, true).mean()
    for shape in ((1, 1), (3, 200)):
        assert (
            sharpen_depth(np.full(shape, 9, np.uint8), np.zeros((*shape, 3), np.uint8)) == 9
        ).all()


@pytest.mark.parametrize(("object_depth", "background_depth"), [(60, 200), (200, 60)])
def test_sharpening_keeps_a_small_object_at_every_offset_from_the_seed_grid(
    object_depth, background_depth
):
    for x, y in itertools.product(range(SEED_STEP), repeat=2):
        disc = cv2.circle(np.zeros((120, 160), np.uint8), (70 + x, 60 + y), 10, 255, -1)
        true_depth = np.where(disc, object_depth, background_depth).astype(np.uint8)
        sharp = sharpen_depth(cv2.GaussianBlur(true_depth, (0, 0), 6), np.dstack([disc] * 3))
        assert abs(sharp[disc > 0].mean() - object_depth) < 50, (x, y)
