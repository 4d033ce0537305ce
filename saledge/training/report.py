"""A run's progress output: a progress bar, one line per epoch, and TensorBoard logs."""

from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from torch.utils.tensorboard import SummaryWriter

from saledge.core.errors import OutputError


class TrainingReporter:
    """With a quiet console, as on every rank but 0, it writes nothing."""

    def __init__(
        self, console: Console, output_directory: Path, step: int, step_count: int
    ) -> None:
        self._step, self._bar = step, Progress(console=console)
        self._task = self._bar.add_task("training", total=step_count, completed=step)
        try:
            self._log = (
                None
                if console.quiet
                else SummaryWriter(output_directory / "logs", purge_step=step + 1)
            )
        except OSError as error:
            raise OutputError(f"cannot write in {output_directory}: {error.strerror}") from error

    def __enter__(self) -> "TrainingReporter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()
        if self._log:
            self._log.close()

    def log_step(self, loss: float) -> None:
        self._step += 1
        self._bar.update(self._task, advance=1, description=f"loss {loss:.3f}")
        self._write_scalars({"loss": loss})

    def log_epoch(self, epoch: int, scores: Mapping[str, float]) -> None:
        self._bar.console.print(
            f"epoch {epoch}: S-measure {scores['s_measure']:.4f}, MAE {scores['mae']:.4f}"
        )
        self._write_scalars({f"validation/{name}": score for name, score in scores.items()})

    def _write_scalars(self, values: Mapping[str, float]) -> None:
        if self._log:
            for name, value in values.items():
                self._log.add_scalar(name, value, self._step)
