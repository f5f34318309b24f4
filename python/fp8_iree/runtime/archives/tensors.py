"""What the archive formats have in common: a tensor's stated type, and where its bytes lie."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fp8_iree.errors import LoadError
from fp8_iree.runtime.arrays import Array


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an archive. It has no `stated_type` if the archive gives only bytes."""

    path: Path
    key: str
    offset: int
    size: int
    stated_type: str | None = None
    shape: tuple[int, ...] = ()
    #: The numpy type, or `None` unless the stated type is a known one with whole bytes for each
    #: element.
    dtype: np.dtype[Any] | None = None
    #: Whether the stated type packs elements into bytes or blocks, which a program may decode.
    is_packed: bool = False
    #: If not empty, the bytes that a splat tensor repeats. Such a tensor takes no room in the file.
    pattern: bytes = b""

    def __post_init__(self) -> None:
        if not all(isinstance(n, int) and n >= 0 for n in (self.offset, self.size, *self.shape)):
            raise ValueError(f"'{self.key}' has an impossible size")
        if self.dtype is not None and math.prod(self.shape) * self.dtype.itemsize != self.size:
            raise ValueError(f"'{self.key}' does not fill its shape")

    def read(self) -> Array:
        """Copy the tensor's bytes. A mapping would change with the file, and fault if it shrank."""
        if self.pattern:
            return np.resize(np.frombuffer(self.pattern, np.uint8), self.size)
        with reading(self.path) as file:
            file.seek(min(self.offset, os.fstat(file.fileno()).st_size))
            data = np.fromfile(file, np.uint8, self.size)
        if data.size < self.size:
            raise LoadError(f"{self.path} is damaged: it ends before '{self.key}' does")
        return data


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None


def read_exactly(file: BinaryIO, size: int) -> bytes:
    """Read `size` bytes of a header.

    A damaged header may give any size, so it is checked before allocating.
    """
    if size > 1 << 16 and size > os.fstat(file.fileno()).st_size:
        raise ValueError("its header is longer than the file")
    if len(data := file.read(size)) < size:
        raise ValueError("its header is longer than the file")
    return data
