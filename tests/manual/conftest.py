"""The files, mock devices and tiny training recipes on which the manual's code blocks run."""

import itertools
import shutil
import time
from contextlib import closing
from dataclasses import dataclass, replace
from unittest import mock

import cv2
import numpy as np
import onnx
import pytest

import saledge
from saledge.backends import building, registry
from saledge.core.model_info import ModelInfo
from saledge.outputs.registry import OUTPUT_KINDS
from tests.int8_models import build_tiny_model, write_samples
from tests.media.clips import write_clip

MAX_RESULT_COUNT = 8
"""Streams end after this many results, because a camera has no end."""
SAMPLE_COUNTS = {"my-test-set": 2, "ECSSD": 2, "DUTS-TR": 8, "NJU2K-train": 8, "NJU2K-test": 2}


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory, photo, photo_path):
    """Every file and directory that the manual's blocks read."""
    root = tmp_path_factory.mktemp("manual")
    shutil.copytree(photo_path.parent, root / "saledge" / "samples")
    small_photo = cv2.resize(photo, (128, 120), interpolation=cv2.INTER_AREA)
    depth = np.full((120, 128), 1500, np.uint16)
    depth[:10] = 3000
    images = {"photo.jpg": small_photo, "beach.jpg": small_photo[::-1], "photos/a.jpg": small_photo}
    for index in range(6):
        images[f"recording/images/{index:03}.png"] = np.roll(small_photo, index, axis=1)
        images[f"recording/depths/{index:03}.png"] = depth
    for name, pixels in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(root / name), pixels)
    for name in ("clip.mp4", "other.mp4"):
        write_clip(root / name, 3)
    for name, sample_count in SAMPLE_COUNTS.items():
        write_samples(root / name, sample_count, masks=True, depths=name.startswith("NJU2K"))
    write_samples(root / "my-set", 40, masks=True)  # Quantization needs 16 validation images.
    write_samples(root / "footage", 24)
    write_samples(root / "my-footage", 3)
    shutil.copytree(root / "ECSSD" / "masks", root / "results")
    onnx.save(build_tiny_model(), root / "model.onnx")
    return root


class MockCapture:
    """`cv2.VideoCapture` for a camera that shows photo.jpg at 30 fps."""

    def __init__(self, index):
        assert index == 0
        self._pixels = cv2.imread("photo.jpg")

    def isOpened(self):
        return True

    def get(self, property_id):
        return 30.0

    def read(self):
        time.sleep(1 / 30)
        return True, self._pixels.copy()

    def release(self):
        pass


@pytest.fixture
def manual_environment(input_directory, tmp_path, monkeypatch):
    """A working directory with the inputs, a mock camera and window, and no real GPU."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # For the subprocesses of `saledge bench`.
    monkeypatch.setattr(registry, "get_gpu_count", lambda: 0)
    monkeypatch.setattr(cv2, "VideoCapture", MockCapture)
    monkeypatch.setattr(cv2, "imshow", lambda title, pixels: cv2.imencode(".png", pixels))
    monkeypatch.setattr(cv2, "waitKey", lambda delay_ms: -1)
    create_stream = saledge.Detector.stream

    def create_finite_stream(*arguments, **options):
        with closing(create_stream(*arguments, **options)) as results:
            yield from itertools.islice(results, MAX_RESULT_COUNT)

    monkeypatch.setattr(saledge.Detector, "stream", create_finite_stream)
    with mock.patch.dict(registry.BACKENDS), mock.patch.dict(OUTPUT_KINDS):
        yield


@pytest.fixture
def fast_tensorrt(emulated_tensorrt, monkeypatch):
    """An emulated GPU with TensorRT, on which a new engine is timed only once."""
    monkeypatch.setattr(building, "WARM_UP_RUNS", 0)
    monkeypatch.setattr(building, "TIMED_RUNS", 1)


@dataclass(frozen=True)
class EmptyConfig:
    pass


@pytest.fixture
def tiny_recipes(tmp_path, monkeypatch):
    """Each recipe trains a two-layer network for one epoch, with a tiny, random teacher."""
    pytest.importorskip("onnxscript")
    import torch

    from saledge.models.base import SaliencyModel
    from saledge.models.blocks import ConvNormAct
    from saledge.models.registry import ARCHITECTURES, get_model_type
    from saledge.models.weights import write_tensors
    from saledge.training import recipe as recipes

    class TinyModel(SaliencyModel):
        architecture, config_type = "tiny", EmptyConfig

        def __init__(self, config):
            super().__init__(config)
            self.stem = ConvNormAct(8 if self.needs_depth else 6, 8)
            self.head = torch.nn.Conv2d(8, 1, 1)

        def logits(self, cues, depth=None):
            return [self.head(self.stem(cues if depth is None else torch.cat([cues, depth], 1)))]

    class TinyDepthModel(TinyModel):
        architecture, needs_depth = "tiny-rgbd", True

    def write_teacher():
        from transformers import Dinov2Config, Dinov2Model

        config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        if not (tmp_path / "teacher").exists():
            Dinov2Model(config).save_pretrained(tmp_path / "teacher")
        return recipes.Teacher(str(tmp_path / "teacher"), ("stem",))

    load_recipe = recipes.load_recipe

    def load_tiny_recipe(name):
        recipe = load_recipe(name)
        needs_depth = get_model_type(recipe.architecture).needs_depth
        model = (TinyDepthModel if needs_depth else TinyModel)(EmptyConfig())
        inputs = ("image", "depth") if needs_depth else ("image",)
        metadata = ModelInfo(model.architecture, {}, inputs, (32,), 32).to_metadata()
        write_tensors(tmp_path / "start.safetensors", model.state_dict(), metadata)
        return replace(
            recipe,
            architecture=model.architecture,
            config={},
            variants={},
            frozen=(),
            pretrained=None,
            start_from=str(tmp_path / "start.safetensors"),
            sizes=(32,),
            default_size=32,
            train_sizes=((32,),),
            epochs=1,
            batch_size=2,
            extra_repeats=1,
            validation_share=0.4,
            teacher=recipe.teacher and write_teacher(),
            quantize=recipe.quantize and replace(recipe.quantize, max_drop=0.5),
        )

    torch.manual_seed(0)
    monkeypatch.setattr(recipes, "load_recipe", load_tiny_recipe)
    for model_type in (TinyModel, TinyDepthModel):
        monkeypatch.setitem(ARCHITECTURES, model_type.architecture, model_type)
