"""Converting termination signals to an event."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on SIGINT, SIGTERM or SIGHUP.

    An exception raised at an arbitrary line could leave a queue in an inconsistent state.
    """
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A dropped SSH connection must finalise a recording, but must not end one under nohup.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        yield
