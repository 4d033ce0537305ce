"""Four cameras on one detector. One that stalls or fails does not stop the others.

    python examples/four_cameras.py FRONT RIGHT BACK LEFT   # URLs, camera indices or files

Run by the tests on files. Not run with real cameras.
"""

import sys

import saledge


def report_error(camera, error):
    print(f"{camera} failed: {error}", file=sys.stderr)


cameras = dict(zip(("front", "right", "back", "left"), sys.argv[1:], strict=True))
with saledge.load() as detector:
    for result in detector.stream(cameras, on_error=report_error):
        boxes = {item.id: item.box_xyxy for item in result.objects()}
        print(f"{result.key} {result.timestamp_s:.3f} s, {result.dropped} dropped: {boxes}")
