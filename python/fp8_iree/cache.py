"""The on-disk compile cache. Nothing here imports the compiler.

An entry is a file named by the hash of all that decides its content, holding a digest and then the
content. Writers rename finished files into place, so any number may run at once.
"""

import hashlib
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

from iree.runtime import version

import compiler_plugin
from fp8_iree import files

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if moved := os.environ.get("FP8_IREE_CACHE"):
        return Path(moved).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fp8_iree"


@cache
def _compiler_fingerprint() -> bytes:
    """Changes with the compiler's source, and with IREE, whose two packages go by one version."""
    digest = hashlib.sha256(version.PACKAGE_SUFFIX.encode() + version.VERSION.encode())
    for path in sorted(Path(compiler_plugin.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def fetch(description: object, source: bytes, produce: Callable[[], bytes]) -> bytes:
    """What `produce` gives for this source and description, from the cache if it is there whole."""
    key = hashlib.sha256(_compiler_fingerprint() + repr(description).encode() + b"\0")
    key.update(source)
    path = directory() / "compiled" / key.hexdigest()
    try:
        with path.open("rb") as file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
        if hashlib.sha256(content).digest() == digest:
            return content
    except OSError:
        pass
    content = produce()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, hashlib.sha256(content).digest(), content)
    except OSError as error:
        message = f"cannot write to the compile cache in {directory()} ({error.strerror})"
        warnings.warn(f"{message}; FP8_IREE_CACHE moves it", RuntimeWarning, stacklevel=2)
    return content
