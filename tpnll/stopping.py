"""SIGTERM and Ctrl-C as a request, which all ranks honour at the same safe point."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tpnll import ranks

_received: list[int] = []
postponed = False  # set while the weights are in a state that a checkpoint could not resume from


class Stopped(SystemExit):
    """Its code is the shell's for the signal."""


@contextmanager
def deferred() -> Iterator[None]:
    signals = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, lambda number, _: _received.append(number)) for number in signals]
    try:
        yield
    finally:
        _received.clear()
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)


def requested() -> bool:
    """Whether this rank may drop what it is doing, because the next `check` will stop."""
    return bool(_received) and not postponed


def check() -> None:
    if number := max(ranks.gather(_received[0] if requested() else 0)):
        raise Stopped(128 + number)
