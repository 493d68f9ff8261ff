"""Holding signals back while twins work.

A handler runs between any two bytecodes. SLURM's saves a checkpoint, which must not find a twin's weights in
the model, and Ctrl-C must not leave some twins a step ahead of others.
"""

# The public module wraps these two functions in enum conversions that cost ten times the calls themselves.
import _signal
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [int(number) for number in signal.valid_signals() if number < 32]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's signal handlers afterwards. A second Ctrl-C gets through at once."""
    if threading.current_thread() is not threading.main_thread():
        yield  # handlers can be set, and are run, only in the main thread
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    waiting: dict[int, Any] = {}

    def wait(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in waiting:
            handlers[number](number, waiting.pop(number))
        else:
            waiting[number] = frame

    try:
        for number in handlers:
            _signal.signal(number, wait)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in waiting.items():
            handlers[number](number, frame)
