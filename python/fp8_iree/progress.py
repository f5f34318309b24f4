"""Shows that long work is going on, on standard error if that is a terminal."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

T = TypeVar("T")

_BAR_WIDTH = 30


def _show(line: str) -> None:
    if sys.stderr.isatty():
        sys.stderr.write(f"\r\x1b[K{line}")
        sys.stderr.flush()


def bar(items: Sequence[T], label: str) -> Iterator[T]:
    """`items`, counted off."""
    for done, item in enumerate(items):
        filled = "#" * (_BAR_WIDTH * done // len(items))
        _show(f"{label} [{filled:<{_BAR_WIDTH}}] {done}/{len(items)}")
        yield item
    _show("")


@contextmanager
def clock(label: str) -> Iterator[None]:
    """Counts the seconds of work whose length is not known."""
    finished = threading.Event()

    def tick() -> None:
        seconds = count(1)
        while not finished.wait(1):
            # The cursor goes back, so that a warning replaces the line.
            _show(f"{label}: {next(seconds)} s\r")
        _show("")

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        finished.set()
        ticker.join()
