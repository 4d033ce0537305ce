import cv2
import numpy as np

from saledge import SalientObject
from saledge.runtime.tracking import Tracker


def make_object(x, y=0, side=20):
    return SalientObject((x, y, x + side, y + side), (x + side / 2, y + side / 2), side**2, 1.0)


def assign_ids(scenes, fps=30):
    tracker = Tracker()
    return [
        [item.id for item in tracker.update(scene, index / fps)]
        for index, scene in enumerate(scenes)
    ]


def test_ids_do_not_depend_on_object_order():
    assert assign_ids(
        [[make_object(0), make_object(100)], [make_object(104), make_object(3)], []]
    ) == [[1, 2], [2, 1], []]


def test_objects_that_pass_each_other_keep_their_ids():
    scenes = [[make_object(10 * index), make_object(205 - 10 * index, 4)] for index in range(20)]
    assert assign_ids(scenes) == [[1, 2]] * 20


def test_an_object_that_moves_its_own_width_each_frame_keeps_its_id():
    assert assign_ids([[make_object(22 * index)] for index in range(9)]) == [[1]] * 9


def test_an_occluded_object_is_matched_at_its_predicted_position():
    scenes = [[] if 10 <= index < 20 else [make_object(8 * index)] for index in range(21)]
    assert assign_ids(scenes)[-1] == [1]


def test_ids_are_not_reused():
    assert assign_ids([[make_object(0)], [make_object(300)]])[-1] == [2]
    assert assign_ids([[make_object(0)], *[[]] * 40, [make_object(0)]])[-1] == [2]


def test_ids_persist_at_a_low_frame_rate():
    assert assign_ids([[make_object(0)]] * 3, fps=0.2) == [[1]] * 3


def test_a_scene_cut_assigns_new_ids(brightness_detector, photo):
    scenes = [photo // 2, photo // 2, cv2.flip(photo, 0) // 2]
    for scene in scenes:
        scene[200:260, 200:260] = np.uint8(255)
    results = brightness_detector.stream(scenes)
    assert [result.objects()[0].id for result in results] == [1, 1, 2]
