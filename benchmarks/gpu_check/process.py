"""A step runs in a process of its own, so that a fault or a hang costs one step, not the report."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.report import StepResult
from saledge.compiler import cache

ROOT = Path(__file__).resolve().parents[2]
SHUTDOWN_TIMEOUT_S = 5
READY_LINE = "ready to time"
"""A timed step prints it after its imports, and then waits for the end of its standard input."""
SKIPPED_EXIT_STATUS = 77
ROW_PREFIX = '{"name"'


class StepProcess:
    """It starts at once. `finish` must be called."""

    def __init__(
        self, step: str, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> None:
        self.step = step
        self._lines: list[str] = []
        self._is_idle = threading.Event()
        self._start_s = self._end_s = time.monotonic()
        # The tests would otherwise discard their engines, and a second run get no further.
        engine_cache = {cache.DIRECTORY_VARIABLE: str(cache.get_cache_directory().absolute())}
        self._child = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **engine_cache, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that a timeout also ends the processes that it starts
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        with self._child.stdout as output:
            for line in output:
                if line.strip() == READY_LINE:
                    self._is_idle.set()
                elif line.strip():
                    self._lines.append(line.rstrip())
        self._end_s = time.monotonic()
        self._is_idle.set()

    def wait_until_idle(self, deadline_s: float) -> None:
        """Wait until it has printed READY_LINE or ended."""
        self._is_idle.wait(max(deadline_s - time.monotonic(), 0))

    def resume(self) -> None:
        """Let a timed step begin."""
        self._start_s = time.monotonic()
        self._child.stdin.close()

    def finish(self, deadline_s: float, keep_log: bool = False) -> StepResult:
        """Wait for it to end, or stop it at `deadline_s` on `time.monotonic`'s clock."""
        self._child.stdin.close()
        try:
            code = self._child.wait(max(deadline_s - time.monotonic(), 0))
            status = {0: "passed", SKIPPED_EXIT_STATUS: "skipped"}.get(code, "failed")
        except subprocess.TimeoutExpired:
            status = "timed out"
            self._send_signal(signal.SIGINT)  # pytest answers this with its summary so far
            self._reader.join(SHUTDOWN_TIMEOUT_S)
            self.kill()
        self._reader.join(SHUTDOWN_TIMEOUT_S)
        rows = [json.loads(line) for line in self._lines if line.startswith(ROW_PREFIX)]
        log = [line for line in self._lines if not line.startswith(ROW_PREFIX)]
        summary = log[-1] if log and (status != "passed" or keep_log) else ""
        text = "\n".join(log) if summary and status != "skipped" else ""
        return StepResult(
            self.step, status, max(self._end_s - self._start_s, 0), summary, text, rows
        )

    def kill(self) -> None:
        if self._child.returncode is None:
            self._send_signal(signal.SIGKILL)
            self._child.wait()

    def _send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, number)
