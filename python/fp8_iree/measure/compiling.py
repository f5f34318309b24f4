"""Compiles many programs at once, before any is timed."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def compile_all(compile: Callable[[T], object], items: Sequence[T]) -> None:
    """Compile all the items in parallel, to fill the cache.

    Each thread waits for a compiler process of its own.
    """
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
        try:
            for _ in tqdm(pool.map(compile, items), "compiling", len(items), False, disable=None):
                pass
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
