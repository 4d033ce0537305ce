"""A training run: from a recipe and a labelled directory to checkpoints."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import track
from torch.utils.data import DataLoader

from saledge.core.errors import InputError, OutputError
from saledge.core.model_info import ModelInfo
from saledge.evaluation.metrics import compute_mae, compute_s_measure
from saledge.media.datasets import Sample
from saledge.media.depth import prepare_depth
from saledge.media.resize import enlarge, resize_to_square
from saledge.models.base import SaliencyModel
from saledge.training import qat
from saledge.training.augmentation.examples import read_labelled_image
from saledge.training.batches import BatchDataset, read_samples, split_samples
from saledge.training.console import create_console
from saledge.training.hardware import Hardware, use_hardware
from saledge.training.labelling.teacher import FeatureCache, create_teacher
from saledge.training.recipe import Recipe
from saledge.training.report import TrainingReporter
from saledge.training.start import create_model_info, load_initial_model, resolve_recipe
from saledge.training.state import TrainingState

LAST_CHECKPOINT = "last.safetensors"
BEST_CHECKPOINT = "best.safetensors"
LOCK_FILE = ".lock"
CHECKPOINT_INTERVAL_S = 60


def train_model(
    recipe: Recipe,
    data: Path,
    output_directory: Path,
    *,
    extra: Sequence[Path] = (),
    workers: int = 0,
    cache_gb: float = 0,
) -> Path:
    """Start or resume the run in `output_directory`, and return its best checkpoint's path.

    The `extra` sets are used for training only; validation images come from `data` alone.
    """
    last_checkpoint = output_directory / LAST_CHECKPOINT
    best_checkpoint = output_directory / BEST_CHECKPOINT
    with use_hardware() as hardware, _lock_directory(output_directory, hardware):
        console = create_console(quiet=hardware.rank > 0)
        torch.manual_seed(recipe.seed)
        is_resuming = last_checkpoint.exists()
        if best_checkpoint.exists() and not is_resuming:
            raise InputError(
                f"{output_directory} holds another run's {BEST_CHECKPOINT}: "
                "choose another output directory"
            )
        recipe = resolve_recipe(recipe, last_checkpoint)
        model, inherited = load_initial_model(recipe, last_checkpoint)
        samples = read_samples(data, recipe, model.needs_depth)
        training, validation = split_samples(samples, recipe.validation_share)
        calibration_split = qat.CalibrationSplit(
            data, *({samples[i].image for i in p} for p in (training, validation))
        )
        primary_count = len(samples)
        for directory in extra:
            samples += read_samples(directory, recipe, model.needs_depth)
        training += [*range(primary_count, len(samples))] * recipe.extra_repeats
        info = create_model_info(model, recipe, samples, inherited)
        cache_bytes = int(cache_gb * 1e9 / max(1, workers))
        batches = BatchDataset(
            samples, training, recipe, cache_bytes, (hardware.rank, hardware.world_size)
        )
        if not is_resuming:  # Report a damaged file before a checkpoint pins the data set.
            for index in track(range(len(samples)), "reading", console=console):
                batches.read_image(index)
        with hardware.run_rank_zero_first():
            features = _compute_teacher_features(recipe, samples, primary_count, hardware, console)
            if recipe.quantize and hardware.rank == 0 and not is_resuming:
                qat.calibrate_initial_model(
                    model, info, recipe.quantize, calibration_split, output_directory, console.print
                )
        if recipe.quantize:
            qat.simulate_int8(
                model, output_directory / qat.START_MODEL, output_directory / qat.START_RANGES
            )
        state = TrainingState(model, recipe, features, hardware)
        if is_resuming:
            state.resume(last_checkpoint, info)
        else:
            state.save(last_checkpoint, info)
        _run_steps(
            state,
            batches,
            [samples[i] for i in validation],
            info,
            output_directory,
            workers,
            console,
        )
    if recipe.quantize and hardware.rank == 0:
        qat.export_final_model(
            best_checkpoint,
            recipe.quantize,
            calibration_split,
            output_directory,
            console.print,
        )
    return best_checkpoint


@contextmanager
def _lock_directory(output_directory: Path, hardware: Hardware) -> Iterator[None]:
    """Exclude a second run. The operating system releases the lock when the process exits."""
    with ExitStack() as stack:
        try:
            if hardware.rank == 0:
                stack.enter_context(FileLock(output_directory / LOCK_FILE, timeout=0))
        except Timeout as error:
            raise InputError(f"another run is training in {output_directory}") from error
        except OSError as error:
            raise OutputError(f"cannot write in {output_directory}: {error.strerror}") from error
        yield


def _compute_teacher_features(
    recipe: Recipe,
    samples: Sequence[Sample],
    primary_count: int,
    hardware: Hardware,
    console: Console,
) -> FeatureCache | None:
    """The PCA is fitted to the first `primary_count` samples, as in `saledge label`."""
    if recipe.teacher is None:
        return None
    images = [sample.image for sample in samples]
    teacher = create_teacher(recipe, images[:primary_count], hardware.autocast())
    return teacher.compute_features(images, partial(track, console=console))


def _run_steps(
    state: TrainingState,
    batches: BatchDataset,
    validation: Sequence[Sample],
    info: ModelInfo,
    output_directory: Path,
    workers: int,
    console: Console,
) -> None:
    step_count, progress = len(batches), state.progress
    loader = DataLoader(
        batches, None, sampler=range(progress.step, step_count), num_workers=workers
    )
    last_save_time = time.monotonic()
    with TrainingReporter(console, output_directory, progress.step, step_count) as reporter:
        for batch in loader:
            if progress.has_stalled(state.recipe.stop_after):
                console.print(f"stopped early: {state.recipe.stop_after} epochs without a new best")
                break
            reporter.log_step(state.train_step(batch, step_count))
            if progress.step % batches.steps_per_epoch == 0:
                scores = validate_model(state.average, validation, info.default_size)
                progress.history.append(state.hardware.broadcast_scores(scores))
                reporter.log_epoch(len(progress.history), scores)
                if progress.epochs_since_best == 0:
                    state.save_model(output_directory / BEST_CHECKPOINT, info)
            elif time.monotonic() - last_save_time < CHECKPOINT_INTERVAL_S:
                continue
            state.save(output_directory / LAST_CHECKPOINT, info)
            last_save_time = time.monotonic()


@torch.no_grad()
def validate_model(model: SaliencyModel, samples: Sequence[Sample], size: int) -> dict[str, float]:
    """Mean scores, with each frame prepared and each map enlarged as a detector does."""
    device, scores = next(model.parameters()).device, []
    for read_image in map(read_labelled_image, samples):
        inputs: list[np.ndarray] = [resize_to_square(read_image.image, size)]
        if read_image.depth is not None:
            inputs.append(prepare_depth(read_image.depth, size))
        probability = model(*(torch.from_numpy(x)[None].to(device) for x in inputs))[0, 0]
        saliency = enlarge((probability * 255).round().byte().cpu().numpy(), *read_image.mask.shape)
        scores.append(
            [metric(saliency, read_image.mask > 127) for metric in (compute_s_measure, compute_mae)]
        )
    return dict(zip(("s_measure", "mae"), np.mean(scores, 0).tolist(), strict=True))
