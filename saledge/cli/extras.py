"""Converting a missing training package to an error that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from saledge.core.errors import BackendError


@contextmanager
def require_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise BackendError(
            f"this command needs {error.name}: install saledge with its `train` extra"
        ) from error
