"""Fixtures for all tests. They import only what the GPU path itself needs."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import cv2
import pytest

import saledge
from saledge.backends import registry
from saledge.runtime.probe import SAMPLE_PHOTO

pytest_plugins = ["tests.emulation.fixtures"]

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=50, database=None
    )
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if registry.get_gpu_count() == 0:
            pytest.skip("needs an NVIDIA GPU")
        if not registry.is_installed("cupy"):
            pytest.skip("needs CuPy")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Engines that tests build stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("cache")
        patch.setenv("XDG_CACHE_HOME", str(directory))
        # The GPU check sets it, to keep its engines between runs.
        patch.setenv("SALEDGE_CACHE", os.environ.get("SALEDGE_CACHE") or str(directory / "saledge"))
        yield


@pytest.fixture(scope="session")
def photo_path():
    return SAMPLE_PHOTO


@pytest.fixture(scope="session")
def photo(photo_path):
    """The sample photo: read-only uint8 (480, 512, 3) BGR."""
    pixels = cv2.imread(str(photo_path))
    pixels.flags.writeable = False
    return pixels


@pytest.fixture(scope="session")
def detector():
    """The bundled model on the CPU, at its smallest size."""
    with saledge.load(backend="cpu", size=160, threads=1) as loaded:
        yield loaded


@pytest.fixture
def brightness_detector(detector):
    """A detector that marks white pixels as salient, without a network."""
    from tests.media.clips import create_brightness_detector

    return create_brightness_detector(detector)


@pytest.fixture(scope="session")
def small_vit(tmp_path_factory):
    """A two-block mcsnet-vit with random weights, and the path of its exported file."""
    pytest.importorskip("onnxscript")
    from tests.models.small_vit import export_small_vit

    path = tmp_path_factory.mktemp("vit") / "model.onnx"
    return export_small_vit(path), path


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run `saledge ARGUMENTS...` in this process."""
    from saledge.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Finished(status, *capsys.readouterr())

    return run
