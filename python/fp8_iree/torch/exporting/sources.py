"""Gives the MLIR of exported programs, from the compile cache if it can."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree

from fp8_iree import files, progress
from fp8_iree.compiler import cache, exports
from fp8_iree.errors import CompileError, Error, from_compiler
from fp8_iree.torch.exporting.segments import Segment, type_text
from fp8_iree.torch.exporting.weights import Weight, weights_of


def source_of(exported: Any, weights_file: Path | None) -> exports.Imported:
    """MLIR bytecode for a program, for several by their names, or for a .pt2 file.

    With `weights_file`, large weights are parameters, and a function writes them there, once.
    """
    if weights_file and weights_file.suffix != ".safetensors":
        raise CompileError(f"save_parameters must name a .safetensors file, not {weights_file}")
    if not isinstance(exported, ExportedProgram | Mapping):
        exported = _load(exported)
    programs = dict(exported) if isinstance(exported, Mapping) else {"main": exported}
    for name, program in programs.items():
        if not (isinstance(name, str) and isinstance(program, ExportedProgram)):
            kind = type(program).__name__
            raise CompileError(f"'{name}' must name what torch.export.export gives, not {kind}")
    weights = weights_of(programs)
    distinct = dict.fromkeys(weights.values())
    outside = dict.fromkeys(weight for weight in distinct if weights_file and weight.is_large)

    digest = hashlib.sha256()
    for weight in distinct:
        digest.update(b"outside" if weight in outside else weight.data.data)
    graphs = [(name, str(program)) for name, program in programs.items()]
    held = [(node.name, weight.name, type_text(weight.tensor)) for node, weight in weights.items()]

    description = graphs, held, digest.digest()
    source = _fetch(description, lambda module: module.bytecode(programs, weights, outside))
    return source, functools.cache(lambda: _save(outside, weights_file)) if weights_file else None


def source_of_segment(segment: Segment) -> bytes:
    """MLIR bytecode whose function `main` takes a segment's inputs and gives its outputs."""
    return _fetch(segment.key, lambda module: module.segment_bytecode(segment))


def _fetch(description: object, build: Callable[[Any], bytes]) -> bytes:
    """A cached source. On a miss, `build` is given `module.py`, which needs the compiler."""

    def produce() -> bytes:
        with from_compiler(), progress.clock("importing"):
            from fp8_iree.torch.exporting import module

            return build(module)

    digest = hashlib.sha256(torch.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    try:
        return cache.fetch(description, digest.digest(), produce)
    except Error:
        raise
    except Exception as error:  # PyTorch's and the importer's have no common base
        detail = str(error).partition("\n")[0]
        raise CompileError(f"cannot import the PyTorch program: {detail}") from error


def _load(file: Any) -> ExportedProgram:
    # The file names the classes that held its inputs and results. They may not be importable here,
    # and a compiled function takes and gives flat lists.
    flat = _pytree.tree_structure(((), {}))
    try:
        with mock.patch("torch._export.serde.serialize.treespec_loads", return_value=flat):
            return torch.export.load(file)
    except Exception as error:
        raise CompileError(f"PyTorch cannot load this .pt2 file: {error}") from error


def _save(weights: Iterable[Weight], path: Path) -> None:
    tensors = {weight.name: weight.tensor.cpu().contiguous().clone() for weight in weights}
    files.write_output(path, safetensors.torch.save(tensors))
