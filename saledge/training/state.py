"""The mutable state of a run, and its checkpoints."""

import copy
import dataclasses
import json
import math
import reprlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from saledge.core.errors import InputError, ModelError
from saledge.core.model_info import ModelInfo
from saledge.core.settings import parse_table
from saledge.models.base import SaliencyModel
from saledge.models.weights import read_tensors, write_tensors
from saledge.training.batches import Batch
from saledge.training.hardware import Hardware
from saledge.training.labelling.teacher import FeatureCache
from saledge.training.objective import Objective
from saledge.training.recipe import Recipe

WARM_UP_STEPS = 300
MAX_GRADIENT_NORM = 2.0


@dataclass
class Progress:
    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    """Each finished epoch's validation scores."""

    @property
    def epochs_since_best(self) -> int:
        return self._count_epochs_since_best()[-1]

    def count_plateaus(self, epochs: int) -> int:
        """How many times this many epochs in a row have brought no new best."""
        return sum(count > 0 and count % epochs == 0 for count in self._count_epochs_since_best())

    def has_stalled(self, epochs: int | None) -> bool:
        return bool(epochs and self.count_plateaus(epochs))

    def _count_epochs_since_best(self) -> list[int]:
        """For each finished epoch, how many had passed since the best until then."""
        best, counts = -math.inf, [0]
        for scores in self.history:
            score = scores["s_measure"] - scores["mae"]
            counts.append(0 if score > best else counts[-1] + 1)
            best = max(best, score)
        return counts[1:]


class TrainingState:
    def __init__(
        self,
        model: SaliencyModel,
        recipe: Recipe,
        features: FeatureCache | None,
        hardware: Hardware,
    ) -> None:
        self.recipe, self.hardware, self.progress = recipe, hardware, Progress()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.objective = Objective(model, recipe, features)
        hardware.move_module(self.average)
        hardware.move_module(self.objective)
        self.forward: nn.Module = self.objective
        if hardware.world_size > 1:
            self.forward = nn.parallel.DistributedDataParallel(self.objective)
        self.trainable_parameters = {
            n: p for n, p in self.objective.named_parameters() if p.requires_grad
        }
        self.optimizer = torch.optim.AdamW(self._create_parameter_groups(), fused=True)
        is_half = hardware.autocast().fast_dtype == torch.float16
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=is_half)
        self._averaged, self._current = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (self.average, model)
        )

    def _create_parameter_groups(self) -> list[dict[str, Any]]:
        recipe = self.recipe
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.trainable_parameters.items():
            backbone_rate = name.startswith("model.backbone.") and recipe.backbone_learning_rate
            block_count = self.objective.model.count_blocks_above(name.removeprefix("model."))
            rate = (backbone_rate or recipe.learning_rate) * recipe.layer_decay**block_count
            # Biases, norms and embeddings have no weight decay.
            decay = recipe.weight_decay if parameter.ndim > 1 and name.endswith(".weight") else 0
            groups.setdefault((rate, decay), []).append(parameter)
        return [
            {"params": parameters, "peak": rate, "weight_decay": decay}
            for (rate, decay), parameters in groups.items()
        ]

    def compute_rate_factor(self, step_count: int) -> float:
        """The share of the peak learning rate: a warm-up and a cosine, or halved at plateaus."""
        if self.recipe.halve_after:
            return 0.5 ** self.progress.count_plateaus(self.recipe.halve_after)
        step = self.progress.step
        warm_up = min(1, (step + 1) / min(WARM_UP_STEPS, step_count / 10))
        return warm_up * (1 + math.cos(math.pi * step / step_count)) / 2

    def train_step(self, batch: Batch, step_count: int) -> float:
        """Take one of the run's `step_count` steps, and return its loss."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.compute_rate_factor(step_count)
        with self.hardware.autocast():
            loss = self.forward(Batch(*(x.to(self.hardware.device) for x in batch)))
        if not loss.isfinite():
            raise InputError(
                f"the loss is {float(loss.detach())} at step {self.progress.step}: start a new run "
                f"with learning_rate below {self.recipe.learning_rate}"
            )
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(
            self.trainable_parameters.values(), MAX_GRADIENT_NORM, foreach=True
        )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.progress.step += 1
        # The decay ramps up, so that the initial weights do not dominate a short run's average.
        decay = min(self.recipe.average_decay, self.progress.step / (self.progress.step + 9))
        torch._foreach_lerp_(self._averaged, self._current, 1 - decay)
        return float(loss.detach())

    def save_model(self, path: Path, info: ModelInfo) -> None:
        if self.hardware.rank == 0:
            write_tensors(path, self.average.state_dict(), self._create_metadata(info))

    def save(self, path: Path, info: ModelInfo) -> None:
        """The averaged model under its own names, so that this file can be exported too."""
        if self.hardware.rank > 0:
            return
        tensors = dict(self.average.state_dict())
        tensors |= {f"live/{name}": x for name, x in self.objective.state_dict().items()}
        for name, parameter in self.trainable_parameters.items():
            moments = self.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{name}/{key}": x for key, x in moments.items()}
        run = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict()}
        write_tensors(path, tensors, self._create_metadata(info) | {"run": json.dumps(run)})

    def _create_metadata(self, info: ModelInfo) -> dict[str, str]:
        history = self.progress.history
        progress_entries = {
            "steps": self.progress.step,
            "validation": history[-1] if history else None,
        }
        return dataclasses.replace(
            info, provenance=info.provenance | progress_entries
        ).to_metadata()

    def resume(self, path: Path, info: ModelInfo) -> None:
        tensors, metadata = read_tensors(path)
        _check_same_run(ModelInfo.from_metadata(metadata, str(path)), info, path)
        try:
            run = json.loads(metadata["run"])
            self.average.load_state_dict({n: tensors[n] for n in self.average.state_dict()})
            live = {name: tensors[f"live/{name}"] for name in self.objective.state_dict()}
        except KeyError as error:
            raise ModelError(f"cannot resume from {path}: it lacks {error}") from error
        self.objective.load_state_dict(live)
        self.progress = Progress(**run["progress"])
        if run["scaler"]:
            self.scaler.load_state_dict(run["scaler"])
        for key, tensor in tensors.items():
            if key.startswith("optimizer/"):
                _, name, moment = key.split("/")
                parameter = self.trainable_parameters[name]
                # The fused optimiser needs each moment laid out in memory as its parameter is.
                buffer = (
                    parameter.new_empty(()) if moment == "step" else torch.empty_like(parameter)
                )
                self.optimizer.state[parameter][moment] = buffer.copy_(tensor)


def _check_same_run(stored: ModelInfo, expected: ModelInfo, path: Path) -> None:
    """A directory holds one run, of which only `epochs` may change."""
    old, new = (
        asdict(parse_table(Recipe, info.provenance.get("recipe", {}), str(path)))
        | {"data": info.provenance.get("data"), "epochs": None}
        for info in (stored, expected)
    )
    changed = [
        f"{key} ({reprlib.repr(old[key])}, now {reprlib.repr(new[key])})"
        for key in new
        if json.dumps(old[key]) != json.dumps(new[key])
    ]
    if changed:
        raise InputError(
            f"{path.parent} holds a run that differs in {', '.join(changed)}: "
            "choose another output directory"
        )
