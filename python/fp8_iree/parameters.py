"""Finds the weights that a program names as IREE parameters, in archives or in arrays."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from iree import runtime

from compiler_plugin.rounding import ceil_div
from fp8_iree import arrays, devices
from fp8_iree.arrays import Array
from fp8_iree.dtypes import can_pass
from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.signature import Parameter

Archive = str | os.PathLike[str]
#: An archive; a mapping of keys to arrays, and of scopes to archives; or a list of those.
Source = Archive | Mapping[str, Any]
Sources = Source | Sequence[Source]

_FORMATS = (".irpa", ".safetensors", ".gguf")
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * n}": f"{kind.lower()}{n}" for kind in "IUF" for n in (1, 2, 4, 8)},
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@dataclass(frozen=True)
class _Entry:
    #: `None` serves any scope.
    scope: str | None
    key: str
    origin: str
    #: Mere bytes, unless the source says what they are.
    data: Array
    is_typed: bool


def find(wanted: Sequence[Parameter], sources: Sources) -> dict[Parameter, Array]:
    """The bytes of each parameter. Archives are mapped, not read."""
    listed = [sources] if isinstance(sources, str) or not isinstance(sources, Sequence) else sources
    entries: dict[str, list[_Entry]] = {}
    for source in listed:
        for entry in _entries(source):
            entries.setdefault(entry.key, []).append(entry)
    scopes = Counter(key for _, key in {(each.scope, each.key) for each in wanted})
    found = {}
    for parameter in wanted:
        fitting = [e for e in entries.get(parameter.key, ()) if e.scope in (None, parameter.scope)]
        if not fitting:
            raise ArgumentError(f"the program needs the parameter {parameter}, which was not given")
        if len(fitting) > 1:
            origins = " and in ".join(each.origin for each in fitting)
            raise ArgumentError(f"the parameter {parameter} is in {origins}")
        if fitting[0].scope is None and scopes[parameter.key] > 1:
            raise ArgumentError(f"several scopes have '{parameter.key}', so each needs its archive")
        found[parameter] = _checked(parameter, fitting[0])
    return found


def provider(found: Mapping[Parameter, Array]) -> runtime.VmModule:
    """The module through which a program reads them when it is loaded."""
    indices = {each.scope: runtime.ParameterIndex() for each in found}
    for (scope, key), data in {(p.scope, p.key): data for p, data in found.items()}.items():
        indices[scope].add_buffer(key, data)
    providers = [index.create_provider(scope) for scope, index in indices.items()]
    return runtime.create_io_parameters_module(devices.vm_instance(), *providers)


def _checked(parameter: Parameter, entry: _Entry) -> Array:
    """IREE would take the first bytes of anything that is long enough."""
    type, data = parameter.type, entry.data
    size = ceil_div(math.prod(n or 0 for n in type.shape or ()) * parameter.bits, 8)
    problem = None
    if entry.is_typed and parameter.bits >= 8:
        if not can_pass(data.dtype, type.dtype) or not type.admits(data.shape):
            problem = f"is {data.dtype} of shape {data.shape}"
    elif data.nbytes != size:
        problem = f"has {data.nbytes} bytes, not {size}"
    if problem:
        raise ArgumentError(
            f"the parameter {parameter} must be {type}, but in {entry.origin} {problem}"
        )
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def _entries(source: Source) -> Iterator[_Entry]:
    if isinstance(source, str | os.PathLike):
        yield from _archive(Path(source), None)
    elif isinstance(source, Mapping):
        for name, value in source.items():
            if isinstance(value, str | os.PathLike):
                yield from _archive(Path(value), name)
            else:
                yield _Entry(None, name, "the given arrays", arrays.to_numpy(value), True)
    else:
        raise ArgumentError(f"parameters are paths and mappings, not {type(source).__name__}")


def _archive(path: Path, scope: str | None) -> Iterator[_Entry]:
    if path.suffix not in _FORMATS:
        raise LoadError(f"{path} is no parameter archive; those are {', '.join(_FORMATS)} files")
    index = runtime.ParameterIndex()
    try:
        with path.open("rb") as file:
            index.load(str(path))
            is_typed = path.suffix == ".safetensors"
            header = (
                json.loads(file.read(int.from_bytes(file.read(8), "little"))) if is_typed else {}
            )
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except (RuntimeError, ValueError, IndexError) as error:
        raise LoadError(f"{path} is damaged: {devices.runtime_message(error)}") from None
    for key, entry in index.items():
        if entry.is_splat:
            data = np.resize(np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
        else:
            data = np.frombuffer(entry.file_view, np.uint8)
        if dtype := _SAFETENSORS_TYPES.get(header.get(key, {}).get("dtype")):
            try:
                data = data.view(dtype).reshape(header[key]["shape"])
            except (KeyError, TypeError, ValueError):
                raise LoadError(f"{path} is damaged: '{key}' does not fill its shape") from None
        yield _Entry(scope, key, str(path), data, bool(dtype))
