"""Lists a .safetensors file's tensors. IREE's reader skips the types, and keeps JSON's escapes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fp8_iree.runtime.archives.tensors import StoredTensor, read_exactly
from fp8_iree.runtime.dtypes import NUMPY_TYPES

_MLIR_NAMES = {
    **{f"I{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "BOOL": "i1",
    "BF16": "bf16",
    "F8_E4M3": "f8E4M3FN",
    "F8_E5M2": "f8E5M2",
    "F8_E4M3FNUZ": "f8E4M3FNUZ",
    "F8_E5M2FNUZ": "f8E5M2FNUZ",
    "F8_E8M0": "f8E8M0FNU",
}
#: The safetensors name for E2M1, packed two to a byte, low nibble first.
PACKED_F4 = "F4"
_PACKED = (PACKED_F4, "F6_E2M3", "F6_E3M2")


def list_tensors(path: Path, file: BinaryIO) -> Iterator[StoredTensor]:
    import safetensors  # a module with no such parameters does not need it

    try:
        with safetensors.safe_open(path, "numpy") as archive:
            entries = {key: archive.get_slice(key) for key in archive.offset_keys()}
            stated = {key: (e.get_dtype(), tuple(e.get_shape())) for key, e in entries.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    # The library has checked that the tensors follow the header in this order, with no gaps.
    offset = int.from_bytes(read_exactly(file, 8), "little") + 8
    for key, (name, shape) in stated.items():
        width = re.search(r"\d+", name)
        size = math.prod(shape) * (int(width[0]) if width else 8) // 8
        dtype = NUMPY_TYPES[_MLIR_NAMES[name]] if name in _MLIR_NAMES else None
        yield StoredTensor(path, key, offset, size, name, shape, dtype, name in _PACKED)
        offset += size
