"""Handling SIGINT (Ctrl-C) and SIGTERM: raising them as exceptions, and deferring them during writes."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
DEBOUNCE_SECONDS = 1


def set_stop_handler(handler: Callable[[int, object], None]) -> None:
    """Install `handler` for each stop signal that is not ignored, as SIGINT is in a script's background job."""
    for signal_number in STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handler)


def raise_on_stop_signals() -> None:
    """Raise `KeyboardInterrupt` on SIGINT and `SystemExit` on SIGTERM, so that cleanup code runs.

    A signal may arrive twice, through the process group and forwarded by a parent, so a quick repeat is ignored.
    """
    last_signal_time = -float("inf")

    def handle_signal(signal_number: int, _: object) -> None:
        nonlocal last_signal_time
        if time.monotonic() > last_signal_time + DEBOUNCE_SECONDS:
            last_signal_time = time.monotonic()
            raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)

    set_stop_handler(handle_signal)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Hold back stop signals during the block, and deliver the first of them afterwards."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run in the main thread only.
        yield
        return
    pending_signals: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        pending_signals.append(signal_number)

    previous_handlers = {signal_number: signal.signal(signal_number, record_signal) for signal_number in STOP_SIGNALS}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])
