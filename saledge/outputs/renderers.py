"""The render functions of the built-in output kinds."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np

from saledge.detection.saliency import Saliency
from saledge.media import effects
from saledge.media.frame import Frame
from saledge.outputs.registry import RenderOptions


def render_map(result: Saliency, options: RenderOptions) -> Frame:
    return Frame(result.map, "gray")


def render_mask(result: Saliency, options: RenderOptions) -> Frame:
    return Frame(result.mask(options.threshold) * np.uint8(255), "gray")


def render_cutout(result: Saliency, options: RenderOptions) -> Frame:
    bgra = effects.cutout(result.source, _compute_matte(result), clear=True)
    return replace(result.source, pixels=bgra, pixel_format="bgra")


def render_overlay(result: Saliency, options: RenderOptions) -> Frame:
    return effects.overlay(result.source, _compute_matte(result))


def render_blur(result: Saliency, options: RenderOptions) -> Frame:
    return effects.blur(result.source, _compute_matte(result))


def render_replacement(result: Saliency, options: RenderOptions) -> Frame:
    assert options.background is not None
    frame, alpha = result.source, _compute_matte(result)
    if frame.pixel_format == "bgra":
        alpha = cv2.multiply(cv2.extractChannel(frame.pixels, 3), alpha, scale=1 / 255)
    return effects.replace(frame, alpha, options.background)


def render_objects(result: Saliency, options: RenderOptions) -> dict[str, Any]:
    return {"objects": [item.to_dict() for item in result.objects(options.threshold)]}


def _compute_matte(result: Saliency) -> Any:
    return effects.matte(result.source, result.coarse)
