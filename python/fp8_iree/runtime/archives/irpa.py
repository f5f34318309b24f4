"""Reads the index of an IREE parameter archive (.irpa)."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from iree import runtime

from fp8_iree.runtime.archives.tensors import StoredTensor
from fp8_iree.runtime.dtypes import NUMPY_TYPES

#: The prefixes after which iree-turbine and `iree.runtime` state an entry's dtype and shape as
#: JSON.
_TYPED = (b"PYTORCH:", b"TENSORv0:")
_DTYPES = {dtype.name: dtype for dtype in NUMPY_TYPES.values()}


def list_tensors(path: Path, file: BinaryIO) -> Iterator[StoredTensor]:
    index = runtime.ParameterIndex()
    index.load(f"/proc/self/fd/{file.fileno()}", "irpa")  # IREE takes only paths that are UTF-8
    for key, entry in index.items():
        if entry.is_splat:
            tensor = StoredTensor(path, key, 0, entry.length, pattern=entry.splat_pattern)
        else:
            tensor = StoredTensor(path, key, entry.file_storage[1], entry.length)
        if entry.metadata.startswith(_TYPED):
            stated = json.loads(entry.metadata.partition(b":")[2])
            name, shape = stated["dtype"], tuple(stated["shape"])
            if name != "unknown":  # which is what a writer says of a dtype that it has no name for
                tensor = replace(tensor, stated_type=name, shape=shape, dtype=_DTYPES.get(name))
        yield tensor
