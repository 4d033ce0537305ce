"""Robustness to a camera's faults: S-measure under each, and false positives in empty frames.

    python -m benchmarks.robustness ECSSD [--model M] [--size N] [--limit N] [--crops]

The faults have fixed strengths, for photos about 400 pixels wide. Training widens photos much as
`widen_frame` does, so `--crops` tests the same on real pixels alone. The photographed textures come
from scikit-image.
"""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from skimage import data as textures

import saledge
from benchmarks.result_files import Row, create_parser, get_model_name, report_rows, round_value
from saledge.evaluation.scoring import Pair, score_samples
from saledge.media.datasets import Sample, find_samples, read_mask, select_evenly
from saledge.media.image.reading import read_image

Pixels = NDArray[Any]
"""uint8 (H, W, 3) BGR."""

Window = tuple[slice, slice]

HEIGHT, WIDTH = 720, 1280
EMPTY_FRAME_COUNT = 8


def add_noise(image: Pixels, deviation: float, rng: Generator) -> Pixels:
    noise = deviation * rng.standard_normal(image.shape, np.float32)
    return np.rint(image + noise).clip(0, 255).astype(np.uint8)


def apply_motion_blur(image: Pixels, rng: Generator) -> Pixels:
    kernel = np.zeros((11, 11), np.float32)
    kernel[5, 1:10] = 1
    kernel = cv2.warpAffine(
        kernel, cv2.getRotationMatrix2D((5, 5), rng.uniform(0, 180), 1), (11, 11)
    )
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def compress_jpeg(image: Pixels, rng: Generator) -> Pixels:
    return cv2.imdecode(cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, 15))[1], 1)


FAULTS: dict[str, Callable[[Pixels, Generator], Pixels]] = {
    "clean": lambda image, rng: image,
    "dim light: levels x 0.25, noise of deviation 2": lambda x, rng: add_noise(x / 4, 2, rng),
    "noise: deviation 15 of 255": lambda image, rng: add_noise(image, 15, rng),
    "motion blur: 9 pixels, any direction": apply_motion_blur,
    "compression: JPEG quality 15": compress_jpeg,
    "grey": lambda image, rng: cv2.cvtColor(image, cv2.COLOR_BGR2GRAY),
}
OFF_CENTRE = "16:9 frame, the photo at one side"


def create_rng(name: str) -> Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def predict_with_fault(detector: saledge.Detector, fault: str, sample: Sample) -> Pair:
    image = FAULTS[fault](read_image(sample.image), create_rng(sample.name))
    return detector(image, pixel_format="bgr" if image.ndim == 3 else "gray").map, read_mask(
        sample.mask
    )


def widen_frame(image: Pixels, mask: NDArray[np.bool_]) -> tuple[Pixels, NDArray[np.bool_]]:
    """Extend the photo to the right, to 16:9 and by at least a third, with its own background.

    The extension mirrors the photo with its object inpainted, so that it has no seam and
    nothing salient. A frame that is then too wide is extended upwards in the same way.
    """
    height, width = mask.shape
    wide = max(height * 16 // 9, width * 4 // 3)
    margins = (max(0, wide * 9 // 16 - height), 0, 0, wide - width)
    hole = cv2.dilate(mask.astype(np.uint8), np.ones((11, 11), np.uint8))
    small = partial(cv2.resize, dsize=None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    filled = cv2.resize(
        cv2.inpaint(small(image), small(hole * 255), 3, cv2.INPAINT_TELEA), (width, height)
    )
    frame = cv2.copyMakeBorder(
        np.where(hole[..., None], filled, image), *margins, cv2.BORDER_REFLECT
    )
    frame[-height:, :width] = image
    return frame, np.pad(mask, (margins[:2], margins[2:]))


def predict_off_centre(detector: saledge.Detector, sample: Sample) -> Pair:
    """The whole frame is scored. The photo goes to the side that its object is nearer to."""
    image, mask = read_image(sample.image), read_mask(sample.mask)
    half = mask.shape[1] // 2
    step = 1 if mask[:, :half].sum() >= mask[:, half:].sum() else -1
    frame, mask = widen_frame(np.ascontiguousarray(image[:, ::step]), mask[:, ::step])
    return detector(frame[:, ::step]).map, mask[:, ::step]


def score_faults(detector: saledge.Detector, samples: list[Sample]) -> Iterator[Row]:
    sources = {fault: partial(predict_with_fault, detector, fault) for fault in FAULTS}
    sources[OFF_CENTRE] = partial(predict_off_centre, detector)
    scores = {name: score_samples(source, samples) for name, source in sources.items()}
    clean = scores.pop("clean").each("s_measure").mean()
    for name, fault_scores in scores.items():
        yield {
            "Fault": name,
            "S lost": round_value(clean - fault_scores.each("s_measure").mean(), 3),
            "MAE": round_value(fault_scores.each("mae").mean(), 3),
        }


def find_crop_windows(mask: NDArray[np.bool_]) -> tuple[Window, Window] | None:
    """Two 16:9 windows that hold the whole object: in the middle, and in an outer third."""
    left, top, box_width, box_height = cv2.boundingRect(mask.astype(np.uint8))
    width = mask.shape[1] * 7 // 10
    height, middle = width * 9 // 16, left + box_width // 2
    starts = [middle - width * tenths // 10 for tenths in (5, 2, 8)]
    fitting = [
        x
        for x in starts
        if max(0, left + box_width - width) <= x <= min(left, mask.shape[1] - width)
    ]
    if not 0 < box_height <= height <= mask.shape[0] or len(fitting) < 2 or fitting[0] != starts[0]:
        return None
    y = min(max(0, top - (height - box_height) // 2), mask.shape[0] - height)
    centred, off_centre = (np.s_[y : y + height, x : x + width] for x in fitting[:2])
    return centred, off_centre


def score_crops(detector: saledge.Detector, samples: list[Sample]) -> Iterator[Row]:
    windows = {
        sample: pair for sample in samples if (pair := find_crop_windows(read_mask(sample.mask)))
    }

    def predict_crop(index: int, sample: Sample) -> Pair:
        window = windows[sample][index]
        return detector(read_image(sample.image)[window]).map, read_mask(sample.mask)[window]

    centred, off_centre = (
        score_samples(partial(predict_crop, index), list(windows)).each("s_measure").mean()
        for index in range(2)
    )
    yield {"Images": len(windows), "S lost": round_value(centred - off_centre, 3)}


def draw_lit_surface(colour: Any, rng: Generator) -> Pixels:
    """A plain surface, under light that falls off to one side and to the corners."""
    y, x = np.ogrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    light = 1 + rng.uniform(-0.15, 0.15) * x - rng.uniform(0, 0.12) * (x * x + y * y)
    return add_noise(light[..., None] * colour, 2, rng)


def draw_sky(rng: Generator) -> Pixels:
    zenith, horizon = rng.normal((215, 140, 70), 12), rng.normal((240, 215, 190), 8)
    return draw_lit_surface(np.linspace(zenith, horizon, HEIGHT)[:, None], rng)


def draw_carpet(rng: Generator) -> Pixels:
    """Rows of loops in flecked yarn, with patches where the pile lies another way."""
    pitch, (y, x) = rng.uniform(4, 14), np.ogrid[:HEIGHT, :WIDTH]
    loops = np.abs(np.sin(np.pi * x / pitch) * np.sin(np.pi * y / pitch))
    flecks, pile = (
        cv2.resize(rng.standard_normal((rows, rows * 16 // 9)), (WIDTH, HEIGHT))
        for rows in (int(HEIGHT / pitch), 12)
    )
    shade = 0.7 + 0.4 * loops + 0.2 * flecks + 0.05 * pile
    return draw_lit_surface(shade[..., None] * rng.uniform(50, 170, 3), rng)


def crop_texture(photo: Callable[[], Pixels], tint: tuple[float, ...], rng: Generator) -> Pixels:
    """A 16:9 crop of a grey 512x512 photo, turned at random, and tinted half the time."""
    grey = np.rot90(photo(), rng.integers(4))
    width = int(rng.integers(320, 513))
    height = width * 9 // 16
    top, left = rng.integers(513 - height), rng.integers(513 - width)
    crop = cv2.resize(grey[top : top + height, left : left + width], (WIDTH, HEIGHT))
    return (crop[..., None] * (tint if rng.random() < 0.5 else (1, 1, 1))).astype(np.uint8)


EMPTY_SCENES: dict[str, Callable[[Generator], Pixels]] = {
    "lens cap (drawn)": lambda rng: draw_lit_surface(np.full(3, rng.uniform(0, 12)), rng),
    "wall (drawn)": lambda rng: draw_lit_surface(rng.normal(rng.uniform(110, 230), 10, 3), rng),
    "sky (drawn)": draw_sky,
    "sensor noise (drawn)": lambda rng: add_noise(
        np.full((HEIGHT, WIDTH, 3), rng.uniform(20, 128)), rng.uniform(10, 60), rng
    ),
    "carpet (drawn)": draw_carpet,
    "gravel (photo)": partial(crop_texture, textures.gravel, (0.8, 0.92, 1)),
    "brick (photo)": partial(crop_texture, textures.brick, (0.45, 0.55, 1)),
    "grass (photo)": partial(crop_texture, textures.grass, (0.4, 1, 0.6)),
}


def score_empty_frames(detector: saledge.Detector) -> Iterator[Row]:
    for name, draw in EMPTY_SCENES.items():
        rng = create_rng(name)
        percents = [100 * detector(draw(rng)).mask().mean() for _ in range(EMPTY_FRAME_COUNT)]
        yield {
            "Scene": name,
            "Salient pixels, mean %": round_value(np.mean(percents), 2),
            "Worst frame, %": round_value(max(percents), 2),
        }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="a labelled directory")
    parser.add_argument("--size", type=int)
    parser.add_argument("--limit", type=int, help="score only this many images, evenly spaced")
    parser.add_argument("--crops", action="store_true", help="only the real 16:9 crops")
    arguments = parser.parse_args()
    samples = select_evenly(find_samples(arguments.data, with_depth=False), arguments.limit)
    model = {"Model": get_model_name(arguments.model)}
    dataset = model | {"Dataset": arguments.data.resolve().name}
    with saledge.load(arguments.model, size=arguments.size, threads=1) as detector:
        if arguments.crops:
            tables = [("camera_crops", dataset, score_crops(detector, samples))]
        else:
            tables = [
                ("camera_faults", dataset, score_faults(detector, samples)),
                ("empty_frames", model, score_empty_frames(detector)),
            ]
        for table, labels, rows in tables:
            key = " ".join(labels.values())
            report_rows(table, key, (labels | row for row in rows), arguments.save)


if __name__ == "__main__":
    main()
