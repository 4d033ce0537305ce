"""The installed TensorRT, its one logger, and the checking of what its calls return."""

import importlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from packaging.version import Version

from saledge.compiler.tensorrt import INSTALL_HINT, MIN_VERSION, RTX, find_installed_module
from saledge.core.errors import BackendError

__all__ = [
    "IS_RTX",
    "LIBRARY",
    "LOGGER",
    "VERSION",
    "Log",
    "capture_log",
    "raise_on_logged_error",
    "trt",
]

T = TypeVar("T")

_PYTHON_LOGGER = logging.getLogger("saledge.tensorrt")
_LEVELS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)
"""Indexed by `ILogger.Severity`."""
_NO_LOGGED_ERROR = "no error reached saledge; if the application has a TensorRT logger, see its log"


def _import_tensorrt(name: str) -> ModuleType:
    if not name:
        raise BackendError(f"TensorRT is not installed: {INSTALL_HINT}")
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise BackendError(f"{name} does not load ({error}): run `saledge doctor`") from error
    version = module.__version__
    if name != RTX and Version(version).release < MIN_VERSION:
        raise BackendError(f"TensorRT {version} is too old: 10.3 (JetPack 6.1) or later is needed")
    return module


LIBRARY = find_installed_module() or ""
IS_RTX = LIBRARY == RTX
if TYPE_CHECKING:
    import tensorrt as trt
else:
    trt = _import_tensorrt(LIBRARY)
VERSION: str = trt.__version__


class Log:
    """The messages that TensorRT logged on one thread, inside one `capture_log` block."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []

    def create_error(self, action: str) -> BackendError:
        # Later errors follow from the first, and often cite the driver wrongly.
        cause = " ".join(self.errors[0].split()) if self.errors else _NO_LOGGED_ERROR
        return BackendError(f"TensorRT could not {action}: {cause}")

    def require_result(self, result: T | None, action: str) -> T:
        """TensorRT reports failure as None or False. An empty network is falsy, but valid."""
        if result is None or result is False:
            raise self.create_error(action)
        return result

    def construct_object(self, constructor: Callable[[], T], action: str) -> T:
        """Its constructors report failure as a TypeError about a null pointer."""
        try:
            return constructor()
        except TypeError as error:
            raise self.create_error(action) from error


class _ThreadState(threading.local):
    log: Log | None = None


class _Logger(trt.ILogger):  # type: ignore[misc, unused-ignore]
    """Records saledge's own messages, and forwards all others to `logging` at their severity."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.thread_state = _ThreadState()

    def log(self, severity: "trt.ILogger.Severity", msg: str) -> None:
        level, log = _LEVELS[int(severity)], self.thread_state.log
        if log is not None:
            log.lines.append(msg)
            if level >= logging.ERROR:
                log.errors.append(msg)
            # A failure becomes an exception, and a correct INT8 build logs over 100 warnings.
            level = logging.DEBUG
        _PYTHON_LOGGER.log(level, "%s", msg)


LOGGER = _Logger()
"""TensorRT makes the first logger that it is given the process's global one. So this one is never
freed, and may receive the host application's messages."""


@contextmanager
def capture_log() -> Iterator[Log]:
    """Record the calling thread's messages. A nested block hides its own from the outer one."""
    state, log = LOGGER.thread_state, Log()
    outer_log, state.log = state.log, log
    try:
        yield log
    finally:
        state.log = outer_log


@contextmanager
def raise_on_logged_error(action: str) -> Iterator[None]:
    """For calls that return nothing, and report failure only to the logger."""
    with capture_log() as log:
        yield
    if log.errors:
        raise log.create_error(action)
