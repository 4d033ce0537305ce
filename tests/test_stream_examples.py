"""The stream examples, on a detector with deterministic output."""

import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest

import saledge
from tests.media.clips import create_brightness_detector, draw_frame, write_clip

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(detector, monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(saledge, "load", lambda: create_brightness_detector(detector))
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr()

    return run_script


def test_webcam_shows_an_overlay_until_escape(run_example, tmp_path, monkeypatch):
    displayed_frames = []
    monkeypatch.setattr(cv2, "imshow", lambda _, pixels: displayed_frames.append(pixels))
    monkeypatch.setattr(cv2, "waitKey", lambda _: 27 if len(displayed_frames) == 3 else -1)
    run_example("webcam.py", write_clip(tmp_path / "clip.mp4"))
    blue, green, _ = displayed_frames[0][44, 36]
    assert len(displayed_frames) == 3 and green > blue


def test_follow_realsense_keeps_its_target(run_example, tmp_path):
    for directory in ("images", "depths"):
        (tmp_path / directory).mkdir()
    for index in range(3):
        colour = draw_frame(index)
        colour[4 : 4 + 28 * index, 110:155] = 255  # a larger object enters the frame
        cv2.imwrite(str(tmp_path / f"images/{index}.png"), colour)
        cv2.imwrite(str(tmp_path / f"depths/{index}.png"), np.full((96, 160), 1500, np.uint16))
    assert run_example("follow_realsense.py", tmp_path).out.splitlines() == [
        f"object 1: turn {turn} degrees, drive +0.90 m" for turn in (-20, -19, -18)
    ]


def test_four_cameras_continues_after_one_source_fails(run_example, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4", 5)
    (tmp_path / "dead.mp4").write_text("no")
    out, err = run_example("four_cameras.py", clip, clip, tmp_path / "dead.mp4", clip)
    assert sorted(line.split()[0] for line in out.splitlines()) == sorted(
        ["front", "right", "left"] * 5
    )
    assert err.startswith("back failed")


def test_ros2_node_publishes_maps_and_tracked_objects(brightness_detector, monkeypatch):
    module_names = ["rclpy", "rclpy.node", "rclpy.qos", "cv_bridge"]
    modules = {name: MagicMock() for name in [*module_names, "sensor_msgs.msg", "vision_msgs.msg"]}

    class Node:
        def __init__(self, name):
            self.create_publisher = self.create_subscription = lambda *_: MagicMock()

    modules["rclpy.node"].Node = Node
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(saledge, "load", lambda: brightness_detector)
    node = runpy.run_path(str(ROOT / "examples/ros2_node.py"))["SaliencyNode"]()
    for index in range(3):
        image = MagicMock()
        image.header.stamp.sec, image.header.stamp.nanosec = 1_700_000_000, index * 33_000_000
        node.bridge.imgmsg_to_cv2.return_value = draw_frame(index)
        node.on_image(image)
    detection_calls = modules["vision_msgs.msg"].Detection2D.call_args_list
    assert [call.kwargs["id"] for call in detection_calls] == ["1"] * 3
    assert node.map_publisher.publish.call_count == node.object_publisher.publish.call_count == 3
