from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from saledge.calibration.samples import SampleOptions, SkippedFileWarning, select_samples
from saledge.core.errors import InputError
from saledge.media.depth import prepare_depth
from saledge.media.frame import as_frame, prepare_image
from tests.int8_models import draw_scene, write_samples


@pytest.fixture
def select(tmp_path_factory):
    def run(data, count=16, **options):
        temporary_directory = tmp_path_factory.mktemp("scratch")
        with ThreadPoolExecutor(2) as workers:
            return select_samples(
                data, count, SampleOptions([32, 64], **options), temporary_directory, workers
            )

    return run


def list_names(split):
    return [sample.name for sample in split.calibration + split.held_out]


def write_video(path, frames):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (48, 48))
    for frame in frames:
        video.write(frame)
    video.release()
    return path


@pytest.mark.parametrize("masks", [False, True])
def test_rgbd_frames_are_prepared_as_the_runtime_does(select, tmp_path, masks):
    split = select(write_samples(tmp_path, 20, masks, depths=True), needs_depth=True)
    assert (len(split.calibration), len(split.held_out), split.has_masks) == (12, 4, masks)
    assert len(set(list_names(split))) == 16
    sample = split.held_out[0]
    frame = as_frame(tmp_path / sample.name, tmp_path / sample.name.replace("images", "depths"))
    for size in (32, 64):
        assert np.array_equal(sample.load_feeds(size)["image"][0], prepare_image(frame, size))
        assert np.array_equal(sample.load_feeds(size)["depth"][0], prepare_depth(frame.depth, size))


def test_masks_and_depth_maps_are_excluded(select, tmp_path):
    split = select(write_samples(tmp_path, 20, masks=True, depths=True), 60, use_masks=False)
    assert sorted(list_names(split)) == [f"images/{index:03}.png" for index in range(20)]


def test_masks_and_depth_maps_in_nested_datasets_are_excluded(select, tmp_path):
    write_samples(tmp_path / "monday", 20, masks=True, depths=True)
    with pytest.warns(SkippedFileWarning, match="masks or depth maps") as caught:
        split = select(tmp_path, 60)
    assert len(caught) == 2
    assert sorted(list_names(split)) == [f"monday/images/{index:03}.png" for index in range(20)]


def test_selection_between_two_masks_ignores_file_names(select, tmp_path):
    def compute_mask_areas(duplicate_name):
        data = write_samples(tmp_path / duplicate_name, 16, masks=True)
        cv2.imwrite(str(data / "images" / duplicate_name), draw_scene(5)[0])
        cv2.imwrite(str(data / "masks" / duplicate_name), 255 - draw_scene(5)[1])
        split = select(data)
        return [sample.load_mask(32).sum() for sample in split.calibration + split.held_out]

    assert compute_mask_areas("0.png") == compute_mask_areas("z.png")


def test_video_holds_out_whole_segments(select, tmp_path):
    video = write_video(tmp_path / "clip.avi", (draw_scene(index)[0] for index in range(32)))
    held_out = sorted(int(sample.name.split()[-1]) for sample in select(video, 32).held_out)
    assert held_out == [12, 13, 14, 15, 28, 29, 30, 31]


def test_a_few_distinct_frames_are_found_among_many_near_duplicates(select, tmp_path):
    write_samples(tmp_path, 16)
    for index in range(100):
        noise = np.random.default_rng(index).integers(0, 3, (48, 48, 3), np.uint8)
        cv2.imwrite(str(tmp_path / f"again{index}.png"), cv2.add(draw_scene(99)[0], noise))
    split = select(tmp_path, 20)
    assert len(list_names(split)) == 17
    assert split.skipped["near duplicates"] == 99


def test_a_long_video_is_sampled_from_end_to_end(select, tmp_path):
    video = write_video(tmp_path / "clip.avi", (draw_scene(index)[0] for index in range(300)))
    split = select(video)
    indices = sorted(int(name.split()[-1]) for name in list_names(split))
    assert len(indices) == 16
    assert indices[0] < 60
    assert indices[-1] > 240
    assert len(list(split.held_out[0].file.parent.iterdir())) <= 48


def test_corrupt_file_is_reported_and_skipped(select, tmp_path):
    (write_samples(tmp_path, 16) / "torn.jpg").write_bytes(b"\xff\xd8 not much")
    with pytest.warns(SkippedFileWarning, match="torn.jpg"):
        assert len(list_names(select(tmp_path))) == 16


def test_unusable_data_raises_a_specific_error(select, tmp_path):
    def get_error_message(data, **options):
        with pytest.raises(InputError) as caught:
            select(data, **options)
        return str(caught.value)

    assert "holds no images" in get_error_message(tmp_path)
    assert "does not exist" in get_error_message(tmp_path / "absent")
    assert "has 5 usable frames" in get_error_message(write_samples(tmp_path / "few", 5))
    assert "is not a video" in get_error_message(tmp_path / "few" / "000.png")
    assert "needs the directories images/ and depths/" in get_error_message(
        tmp_path / "few", needs_depth=True
    )
    dark = np.random.default_rng(0).integers(0, 5, (40, 48, 48, 3), np.uint8)
    assert "40 black or blank" in get_error_message(write_video(tmp_path / "night.avi", dark))
    assert "not a video" in get_error_message(tmp_path / "night.avi", needs_depth=True)
