"""What MCSNet and HANet must both do."""

import os
from dataclasses import replace

import pytest
import torch

from saledge.media.datasets import find_samples, select_evenly
from saledge.models.registry import create_model
from saledge.training.batches import BatchDataset
from saledge.training.hardware import use_hardware
from saledge.training.recipe import load_recipe
from saledge.training.state import TrainingState

IMAGES, FITTED_IOU, STEPS_BETWEEN_CHECKS = 4, 0.95, 8
VARIANTS = [
    ("mcsnet", {}),
    ("mcsnet", {"svl": False, "join": "after_pyramid", "fusion_order": "fine_to_coarse"}),
    ("hanet", {}),
    ("hanet", {"combine": "product"}),
    ("hanet", {"rgb_attention": False}),
]


@pytest.mark.parametrize(("name", "config"), VARIANTS, ids=str)
def test_the_map_has_the_input_size_and_every_parameter_has_a_gradient(name, config):
    torch.manual_seed(0)
    model = create_model(name, {"width": 0.125, **config})
    image = torch.randint(256, (2, 32, 64, 3), dtype=torch.uint8)
    saliency = model(image, torch.randn(2, 2, 32, 64))
    assert saliency.shape == (2, 1, 32, 64)
    saliency.square().sum().backward()
    assert [n for n, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


@torch.no_grad()
def compute_iou(model, batch):
    device = next(model.parameters()).device
    actual = model(batch.image.to(device), batch.depth.to(device))[:, 0].cpu() > 0.5
    expected = batch.mask > 127
    return float((actual & expected).sum() / (actual | expected).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variable"), [("mcsnet", "SALEDGE_TRAINING_SET"), ("hanet", "SALEDGE_RGBD_SET")]
)
def test_at_full_size_it_fits_four_real_images(name, variable):
    """The paper's recipe, with batches of at most the four images and a rate that follows a cosine.

    Its own rate falls when validation stalls, and here nothing is validated.
    """
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a labelled directory that {name} can train on")
    samples = select_evenly(find_samples(os.environ[variable]), IMAGES)
    recipe = load_recipe(name)
    recipe = replace(recipe, batch_size=min(recipe.batch_size, IMAGES), halve_after=None)
    batches = BatchDataset(samples, range(IMAGES), recipe)
    full_batch = BatchDataset(samples, range(IMAGES), replace(recipe, batch_size=IMAGES))[0]

    torch.manual_seed(0)
    with use_hardware() as hardware:
        state = TrainingState(create_model(name, recipe.config), recipe, None, hardware)
        # Running statistics lag far behind so short a run, so each check takes them afresh.
        model = state.average.train()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        for step in range(1, len(batches) + 1):
            loss = state.train_step(batches[step - 1], len(batches))
            if step % STEPS_BETWEEN_CHECKS == 0 or step == len(batches):
                with hardware.autocast():
                    reached = compute_iou(model, full_batch)
                print(f"{name}, step {step}: loss {loss:.3f}, IoU {reached:.3f}", flush=True)
                if reached > FITTED_IOU + 0.002:  # FP32 may round some pixels the other way.
                    break

    reached = compute_iou(model.eval(), full_batch)
    print(f"{name} at {recipe.default_size}, in FP32 and evaluation mode: IoU {reached:.3f}")
    assert reached > FITTED_IOU
