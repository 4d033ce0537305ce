import shutil

import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def labelled_directory(tmp_path_factory):
    """Twelve bright discs on dark noise, in DUTS-TR's layout."""
    root = tmp_path_factory.mktemp("data") / "DUTS-TR"
    images, masks = root / "DUTS-TR-Image", root / "DUTS-TR-Mask"
    images.mkdir(parents=True)
    masks.mkdir()
    rng = np.random.default_rng(0)
    for index in range(12):
        mask = np.zeros((72, 96), np.uint8)
        cv2.circle(mask, rng.integers(24, 52, 2).tolist(), int(rng.integers(14, 24)), 255, -1)
        image = rng.integers(0, 90, (72, 96, 3), np.uint8)
        image[mask > 0] = rng.integers(170, 256, 3)
        cv2.imwrite(str(images / f"{index:02}.jpg"), image)
        cv2.imwrite(str(masks / f"{index:02}.png"), mask)
    return root


@pytest.fixture
def teacher(tmp_path):
    """The directory of a tiny DINOv2 with random weights."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


@pytest.fixture
def rgbd_pairs(labelled_directory, tmp_path):
    """The same discs with no masks, and with depth in which each is nearer than its background."""
    root = tmp_path / "pairs"
    shutil.copytree(labelled_directory / "DUTS-TR-Image", root / "images")
    (root / "depths").mkdir()
    for path in (labelled_directory / "DUTS-TR-Mask").iterdir():
        depth = np.where(cv2.imread(str(path), 0), 800, 2400).astype(np.uint16)
        depth[:, :4] = 0
        cv2.imwrite(str(root / "depths" / path.name), depth)
    return root
