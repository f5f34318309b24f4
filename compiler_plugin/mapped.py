"""Large programs and modules as mapped files, so that no process holds a copy of their weights."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

#: The fewest bytes that are worth a file.
LARGE = 1 << 20


class Mapped(mmap.mmap):
    """The bytes of an open file, which is kept open with them. They are pickled as its name."""

    file: IO[bytes]

    @staticmethod
    def of(file: IO[bytes]) -> "Mapped":
        mapped = Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.file = file
        return mapped

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self.file.name,)

    def __del__(self) -> None:
        self.file.close()


Data = bytes | Mapped


def _open(name: str) -> Mapped:
    return Mapped.of(open(name, "rb"))  # noqa: PTH123


def written(write: Callable[[IO[bytes]], object], is_named: bool = False) -> Data:
    """Have `write` fill a temporary file, and give its bytes, which are mapped if they are many.

    A mapped file can be sent to another process only if it `is_named`.
    """
    file = (tempfile.NamedTemporaryFile if is_named else tempfile.TemporaryFile)()
    write(file)
    if file.seek(0, os.SEEK_END) >= LARGE:
        return Mapped.of(file)
    with file:
        file.seek(0)
        return bytes(file.read())


def pieces(data: Data, start: int = 0) -> Iterator[bytes]:
    """The bytes from `start` on, read so that few of a file's are in memory at a time."""
    for offset in range(start, len(data), LARGE):
        yield data[offset : offset + LARGE]
        if isinstance(data, Mapped):
            data.madvise(mmap.MADV_DONTNEED)
