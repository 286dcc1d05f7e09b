"""Deferral of Ctrl-C and SIGTERM while several outputs that must agree are replaced."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver SIGINT and SIGTERM after the block. Use this on the main thread only.

    A repeated signal is delivered immediately, so that a blocked write can still be interrupted.
    """
    handlers = {int(number): signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(number, handlers[number])

    # A signal mask is insufficient, since another thread would receive the signal.
    for number in handlers:
        signal.signal(number, record_signal)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)
