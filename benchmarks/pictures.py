"""Draws the contact sheets in docs/images, from the checkout.

python benchmarks/pictures.py cutouts OUT.jpg PHOTO...   # photos above their cutouts
python benchmarks/pictures.py maps OUT.jpg PHOTO...      # photos above their maps
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import saledge
from saledge.media.image.reading import read_image

ROW_HEIGHT, GAP = 200, 6


def render_on_checkerboard(result):
    cutout = result.cutout(follow_edges=True)
    y, x = np.indices(cutout.shape[:2]) * 16 // len(cutout)
    checkerboard, alpha = np.where((x + y) % 2, 255, 215)[..., None], cutout[..., 3:] / 255
    return (cutout[..., :3] * alpha + checkerboard * (1 - alpha)).astype(np.uint8)


def write_contact_sheet(photos, render, out):
    columns = []
    with saledge.load(backend="cpu") as detector:
        for photo in map(read_image, photos):
            size = (ROW_HEIGHT * photo.shape[1] // photo.shape[0], ROW_HEIGHT)
            pair = (photo, render(detector(photo)))
            cells = [cv2.resize(cell, size, interpolation=cv2.INTER_AREA) for cell in pair]
            border = ((GAP // 2,) * 2,) * 2 + ((0, 0),)
            columns.append(np.vstack([np.pad(c, border, constant_values=255) for c in cells]))
    cv2.imwrite(str(out), np.hstack(columns), (cv2.IMWRITE_JPEG_QUALITY, 88))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", choices=["cutouts", "maps"])
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", nargs="+", type=Path)
    arguments = parser.parse_args()
    if arguments.picture == "maps":
        write_contact_sheet(
            arguments.photos, lambda result: np.dstack([result.map] * 3), arguments.out
        )
    else:
        write_contact_sheet(arguments.photos, render_on_checkerboard, arguments.out)
