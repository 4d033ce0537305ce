"""A small head on the teacher's features. Its map is coarse, but it selects objects accurately."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.models.blocks import ConvNormAct, SelfAttention
from saledge.training.hardware import Hardware
from saledge.training.labelling.teacher import FeatureCache, ProgressTracker, warp_planes
from saledge.training.losses import Loss

WIDTH = 128
LAYER_COUNT = 3
BATCH_SIZE = 16
TARGET_SIZE = 128
LEARNING_RATE = 2e-3


def create_head(channels: int) -> nn.Sequential:
    """(N, channels, grid, grid) features -> (N, 1, 4 grid, 4 grid) logits."""
    return nn.Sequential(
        ConvNormAct(channels, WIDTH, 1),
        *(SelfAttention(WIDTH, 4) for _ in range(LAYER_COUNT)),
        ConvNormAct(WIDTH, WIDTH // 2),
        nn.Conv2d(WIDTH // 2, 16, 3, padding=1),
        nn.PixelShuffle(4),
    )


def fit_head(
    features: FeatureCache,
    targets: Mapping[int, NDArray[Any]],
    loss: Loss,
    epochs: int,
    hardware: Hardware,
    track: ProgressTracker,
) -> nn.Module:
    """Train a head towards float (C, TARGET_SIDE, TARGET_SIDE) targets, by index in `features`."""
    torch.manual_seed(0)
    head = create_head(features.channels)
    hardware.move_module(head)
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(list(targets)) for _ in range(epochs)])
    batches = np.array_split(order, max(1, len(order) // BATCH_SIZE))
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, len(batches) + 20, pct_start=0.1
    )
    for batch in track(batches, "teacher's head"):
        planes, target = _augment_batch(features.read(batch), np.stack([targets[i] for i in batch]))
        with hardware.autocast():
            logits = head(planes.to(hardware.device, memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss(logits.float(), target.to(hardware.device)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
    return head.eval().cpu()


@torch.no_grad()
def predict_logits(head: nn.Module, features: FeatureCache, index: int) -> NDArray[np.float32]:
    """The head's (4 grid, 4 grid) output for one image, averaged with that for its mirror image."""
    planes = features.read([index])
    both = head(torch.cat([planes, planes.flip(3)]))[:, 0]
    mean: NDArray[np.float32] = ((both[0] + both[1].flip(1)) / 2).numpy()
    return mean


def _augment_batch(planes: Tensor, targets: NDArray[Any]) -> tuple[Tensor, Tensor]:
    """Random crops and flips. Half are left whole, since resampling blurs the features."""
    count, side = len(planes), planes.shape[-1]
    shares = torch.where(torch.rand(count, 1) < 0.5, 1, 0.7 + 0.3 * torch.rand(count, 2))
    shifts = (1 - shares) * (2 * torch.rand(count, 2) - 1)
    shares[:, 0] *= torch.where(torch.rand(count) < 0.5, -1, 1)
    view = torch.cat([shares.diag_embed(), shifts[..., None]], 2)
    target = warp_planes(torch.from_numpy(targets).float(), view, 8 * side)[0]
    return F.dropout(warp_planes(planes, view, side)[0], 0.1), F.avg_pool2d(target, 2)
