"""The training objective: a module that maps a batch to its loss."""

from fnmatch import fnmatch
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saledge.core.errors import InputError
from saledge.models.base import SaliencyModel
from saledge.training.batches import Batch
from saledge.training.labelling.teacher import FeatureCache, warp_planes
from saledge.training.losses import compute_total_loss, create_loss, ignore_uncertain_pixels
from saledge.training.recipe import Recipe, Teacher


class Distillation(nn.Module):
    """Predicts the teacher's patch features from the outputs of some of the student's modules."""

    def __init__(self, model: SaliencyModel, teacher: Teacher, features: FeatureCache) -> None:
        super().__init__()
        self.features, self.weight = features, teacher.weight
        self.tap_outputs: list[Tensor] = []
        for name in teacher.taps:
            for module in _find_modules(model, name):
                module.register_forward_hook(lambda _, __, output: self.tap_outputs.append(output))
        with torch.no_grad():
            model.eval()(torch.zeros(1, 64, 64, 3, dtype=torch.uint8), torch.zeros(1, 2, 64, 64))
        self.heads = nn.ModuleList(
            nn.Conv2d(x.shape[1], features.channels, 1) for x in self.tap_outputs
        )
        self.tap_outputs.clear()

    def forward(self, batch: Batch) -> Tensor:
        parts = [head(x) for head, x in zip(self.heads, self.tap_outputs, strict=True)]
        self.tap_outputs.clear()
        side = max(part.shape[-1] for part in parts)
        predicted = torch.stack(
            [F.interpolate(x.float(), side, mode="bilinear") for x in parts]
        ).sum(0)
        teacher_planes = self.features.read(batch.sample.tolist()).to(predicted.device)
        target, is_in_image = warp_planes(teacher_planes, batch.view, side)
        return self.weight * ((1 - F.cosine_similarity(predicted, target)) * is_in_image).mean()


class Objective(nn.Module):
    def __init__(self, model: SaliencyModel, recipe: Recipe, features: FeatureCache | None) -> None:
        super().__init__()
        self.model, self.loss = model, create_loss(recipe.loss, recipe.loss_weights)
        self.temperature, self.doubt = recipe.temperature, recipe.doubt
        self.distillation = None
        if recipe.teacher and features is not None:
            self.distillation = Distillation(model, recipe.teacher, features)
        self.train()
        for pattern in recipe.frozen:
            for module in _find_modules(model, pattern):
                module.eval().requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        cues = self.model.colour(batch.image).contiguous(memory_format=torch.channels_last)
        outputs = self.model.logits(cues, batch.depth if self.model.needs_depth else None)
        outputs = [logits / self.temperature for logits in outputs]
        mask = batch.mask[:, None] / 255
        if self.doubt:
            outputs[0], mask = ignore_uncertain_pixels(outputs[0], mask, self.doubt)
        loss = compute_total_loss(self.loss, outputs, mask)
        return loss + self.distillation(batch) if self.distillation else loss


def _find_modules(model: nn.Module, pattern: str) -> list[Any]:
    modules = [module for name, module in model.named_modules() if fnmatch(name, pattern)]
    if not modules:
        raise InputError(f"in the recipe, {pattern!r} matches no module of the model")
    return modules
