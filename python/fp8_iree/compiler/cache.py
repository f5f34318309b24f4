"""The on-disk compile cache. Nothing here imports the compiler.

An entry is a file named by the hash of all that decides its content, holding a digest and then the
content. Writers rename finished files into place, so any number may run at once. An entry's
modification time is that of its last use, and writers evict the oldest beyond the size limit.
"""

import hashlib
import importlib.util
import os
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import compiler_plugin
from fp8_iree import files
from fp8_iree.errors import Error

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_LIMIT = "4G"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
#: The age after which a partial file is taken to have lost its writer, and is deleted.
_ABANDONED_SECONDS = 24 * 60 * 60
#: Listing a large cache takes as long as a compile. So a process lists it again only once it has
#: filled this share of the room that it last found, and evicting frees this share of the limit.
_SHARE = 1 / 16
#: For a folder and a limit, the bytes that this process may store before it lists the folder.
_allowances: dict[tuple[Path, int], float] = {}


def directory() -> Path:
    if moved := os.environ.get("FP8_IREE_CACHE"):
        return Path(moved).expanduser()
    import platformdirs  # running a saved module does not need it

    return platformdirs.user_cache_path("fp8_iree")


def size_limit() -> int:
    """The most bytes that the cache's entries may take together."""
    text = os.environ.get("FP8_IREE_CACHE_SIZE") or _DEFAULT_LIMIT
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if not found:
        raise Error(f"FP8_IREE_CACHE_SIZE must be a size such as 500M or 8G, not '{text}'")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


@cache
def _compiler_fingerprint() -> bytes:
    """A hash of the compiler's source and IREE's version, which its two packages share."""
    # Importing IREE's runtime would take the hook longer than all else that it does.
    runtime = importlib.util.find_spec("iree._runtime_libs.version")
    root = Path(compiler_plugin.__file__).parent
    assert runtime and runtime.origin
    digest = hashlib.sha256(Path(runtime.origin).read_bytes())
    for path in sorted([*root.rglob("*.py"), *root.glob("hook/*.mlir")], key=str):
        digest.update(path.read_bytes())
    return digest.digest()


def fetch(description: object, source: bytes, produce: Callable[[], bytes]) -> bytes:
    """Return the cache entry for this source and description.

    If it is missing or damaged, call `produce` and store the result.
    """
    key = hashlib.sha256(_compiler_fingerprint() + repr(description).encode() + b"\0")
    key.update(source)
    path = directory() / "compiled" / key.hexdigest()
    try:
        with path.open("rb") as file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
        if hashlib.sha256(content).digest() == digest:
            with suppress(OSError):  # the cache may be read-only
                os.utime(path)
            return content
    except OSError:
        pass
    limit, content = size_limit(), produce()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if _DIGEST_BYTES + len(content) <= limit:
            files.write_atomically(path, hashlib.sha256(content).digest(), content)
        left = _allowances.get((path.parent, limit), 0) - _DIGEST_BYTES - len(content)
        _allowances[path.parent, limit] = left if left > 0 else _evict(path.parent, limit) * _SHARE
    except OSError as error:
        message = f"cannot write to the compile cache in {directory()} ({error.strerror})"
        warnings.warn(f"{message}; FP8_IREE_CACHE moves it", RuntimeWarning, stacklevel=2)
    return content


def _evict(folder: Path, limit: int) -> int:
    """Delete the least recently used entries if they exceed `limit` bytes. Give the room left.

    This needs no lock: a reader that has opened an entry keeps it, and one that has not misses.
    """
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):  # another process may be evicting too
            status = path.stat()
            if _ENTRY_NAME.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path.name))
            elif files.is_partial(path) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    room = limit - sum(size for _, size, _ in entries)
    for _, size, name in sorted(entries) if room < 0 else ():
        if room >= 0 and room + size > limit * _SHARE:
            break
        with suppress(OSError):
            (folder / name).unlink()
        room += size
    return room
