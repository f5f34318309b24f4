"""Writes files so that no reader, and no crash, ever sees half of one."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from fp8_iree.errors import Error

_DESCRIPTORS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


def write_atomically(path: Path, *parts: bytes) -> None:
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether `write_atomically` is writing this file, or was killed while it did."""
    return path.match(".*.partial")


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user named, which may be a link, a pipe or a device."""
    try:
        # Standard output may be a file, which the shell has already emptied if it was to be.
        if path.parent in _DESCRIPTORS or (path.exists() and not path.is_file()):
            with path.open("ab") as file:
                file.write(data)
        else:
            write_atomically(path.resolve(), data)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
