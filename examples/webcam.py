"""Show a camera with its salient objects tinted and numbered. Escape quits.

    python examples/webcam.py [CAMERA_INDEX | URL | FILE]

The window needs `opencv-python` in place of `opencv-python-headless`.
Run by the tests on a file, with a mock window. Not run with a real camera.
"""

import sys

import cv2

import saledge
from saledge.media import effects

source = sys.argv[1] if len(sys.argv) > 1 else 0
with saledge.load() as detector:
    for result in detector.stream(source):
        alpha = effects.matte(result.source, result.coarse)
        canvas = effects.overlay(result.source, alpha).to_bgr()
        for item in result.objects():
            left, top, right, bottom = item.box_xyxy
            cv2.rectangle(canvas, (left, top), (right, bottom), (255, 255, 255), 2)
            cv2.putText(canvas, str(item.id), (left + 4, top + 24), 0, 0.8, (255, 255, 255), 2)
        cv2.imshow("saledge", canvas)
        if cv2.waitKey(1) == 27:
            break
