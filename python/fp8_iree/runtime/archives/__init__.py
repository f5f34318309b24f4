"""Reads the tensors of .irpa, .safetensors and .gguf files, with the types that the files state."""

import struct
from pathlib import Path

from fp8_iree.errors import LoadError
from fp8_iree.runtime import devices
from fp8_iree.runtime.archives import gguf, irpa, safetensors
from fp8_iree.runtime.archives.tensors import StoredTensor, reading

__all__ = ["StoredTensor", "list_tensors"]

_FORMATS = {".irpa": irpa, ".safetensors": safetensors, ".gguf": gguf}
#: What parsing raises on a header that holds arbitrary bytes.
_DAMAGE = (RuntimeError, ValueError, LookupError, TypeError, AttributeError, struct.error)


def list_tensors(path: Path) -> list[StoredTensor]:
    """Every tensor in an archive. Only the header is read."""
    if path.suffix not in _FORMATS:
        raise LoadError(f"{path} is no parameter archive; those are {', '.join(_FORMATS)} files")
    with reading(path) as file:
        try:
            return list(_FORMATS[path.suffix].list_tensors(path, file))
        except _DAMAGE as error:
            raise LoadError(f"{path} is damaged: {devices.runtime_message(error)}") from None
