"""Follow one salient object with a RealSense: print how a robot should turn and drive.

    python examples/follow_realsense.py RECORDING   # RECORDING/{images,depths}/*.png, depth in mm
    python examples/follow_realsense.py             # a camera; needs pyrealsense2

Run on recorded frames, by the tests too. `read_camera` has not been run.
"""

import math
import sys
from pathlib import Path

import numpy as np

import saledge

HORIZONTAL_FIELD_OF_VIEW = math.radians(55)  # a D435's colour camera at 640x480
FOLLOW_DISTANCE_M = 0.6
TARGET_TIMEOUT_S = 1.0


def read_recording(directory):
    for image in sorted((directory / "images").glob("*.png")):
        yield image, directory / "depths" / image.name


def read_camera():
    import pyrealsense2 as rs

    config, camera, align = rs.config(), rs.pipeline(), rs.align(rs.stream.color)
    config.enable_stream(rs.stream.color, 640, 480, rs.format.bgr8, 30)
    config.enable_stream(rs.stream.depth, 640, 480, rs.format.z16, 30)
    scale = camera.start(config).get_device().first_depth_sensor().get_depth_scale()
    try:
        while True:
            frames = align.process(camera.wait_for_frames())
            colour, depth = frames.get_color_frame().get_data(), frames.get_depth_frame().get_data()
            yield saledge.Frame(np.asarray(colour), depth=np.asarray(depth), depth_scale=scale)
    finally:
        camera.stop()


live = len(sys.argv) == 1
frames = read_camera() if live else read_recording(Path(sys.argv[1]))
target_id, last_detection_s = None, -math.inf
with saledge.load() as detector:
    for result in detector.stream(frames, live=live):
        objects = {item.id: item for item in result.objects()}
        if (
            target_id not in objects
            and objects
            and result.timestamp_s - last_detection_s > TARGET_TIMEOUT_S
        ):
            target_id = next(iter(objects))  # the largest
        if target_id not in objects:
            print("stop")
            continue
        target, last_detection_s = objects[target_id], result.timestamp_s
        offset_x = 2 * target.centroid_xy[0] / result.source.width - 1
        turn_degrees = math.degrees(math.atan(offset_x * math.tan(HORIZONTAL_FIELD_OF_VIEW / 2)))
        drive_m = 0 if target.distance_m is None else target.distance_m - FOLLOW_DISTANCE_M
        print(f"object {target_id}: turn {turn_degrees:+.0f} degrees, drive {drive_m:+.2f} m")
