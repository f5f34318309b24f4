"""The header of a .safetensors file. IREE's reader skips the types, and keeps JSON's escapes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fp8_iree.archives.tensors import StoredTensor, read_exactly
from fp8_iree.dtypes import NUMPY_TYPES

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
#: E2M1, two to a byte, low nibble first.
PACKED_F4 = "F4"
_PACKED = (PACKED_F4, "F6_E2M3", "F6_E3M2")


def list_tensors(path: Path, file: BinaryIO) -> Iterator[StoredTensor]:
    header = json.loads(read_exactly(file, int.from_bytes(read_exactly(file, 8), "little")))
    header.pop("__metadata__", None)
    for key, entry in header.items():
        stated, (begin, end) = str(entry["dtype"]), entry["data_offsets"]
        if begin < 0:
            raise ValueError(f"'{key}' begins inside the header")
        yield StoredTensor(
            path,
            key,
            offset=file.tell() + begin,
            size=end - begin,
            stated_type=stated,
            shape=tuple(entry["shape"]),
            dtype=NUMPY_TYPES[_MLIR_NAMES[stated]] if stated in _MLIR_NAMES else None,
            is_packed=stated in _PACKED,
        )
