"""Reads a program in any of the forms that a caller may pass."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from compiler_plugin.importing import onnx_files
from fp8_iree.compiler import exports
from fp8_iree.errors import CompileError, from_compiler

Mlir = str | bytes | os.PathLike[str] | exports.Exported

MOST_SOURCE_BYTES = 8 << 30


@dataclass(frozen=True)
class Source:
    data: bytes
    #: The file name that MLIR locations give for the program.
    name: str
    #: Writes the file of `save_parameters`. An older module may need that file as it is, so this
    #: is called only once there is a new module.
    save_parameters: Callable[[], None] | None = None


def read_program(file: BinaryIO) -> bytes:
    """Read a program, and refuse one that is too large.

    A file's size is checked beforehand, and a pipe's as it is read.
    """
    size, pieces = os.fstat(file.fileno()).st_size, [file.read(1)]
    _check_size(size, pieces[0])
    while piece := file.read(max(size, 1 << 24)):
        pieces.append(piece)
        _check_size(sum(map(len, pieces)), pieces[0])
    return b"".join(pieces)


def _check_size(size: int, start: bytes) -> None:
    """Refuse a program of `size` bytes that begins with `start`, if that is too large."""
    if onnx_files.is_onnx(start):
        with from_compiler():
            onnx_files.check_size(size)
    if size > MOST_SOURCE_BYTES:
        raise CompileError(
            f"a program may have at most {MOST_SOURCE_BYTES >> 30} GiB; make its weights parameters"
        )


def read_source(mlir: Mlir, save_parameters: exports.File | None = None) -> Source:
    if exported := exports.source_of(mlir, save_parameters):
        data, save = exported
        return Source(data, "<export>", save)
    if isinstance(mlir, str):
        if mlir.endswith((".mlir", ".mlirbc", ".onnx", ".pt2")) and "\n" not in mlir:
            raise CompileError(f"a string is taken as MLIR text; for a file, pass Path({mlir!r})")
        mlir = mlir.encode()
    if isinstance(mlir, bytes):
        _check_size(len(mlir), mlir)
        return Source(mlir, "<mlir>")
    if not isinstance(mlir, os.PathLike):
        raise CompileError(
            f"the program must be MLIR text, bytes or a Path, not {type(mlir).__name__}"
        )
    path = Path(mlir)
    try:
        with path.open("rb") as file:
            source = read_program(file)
    except OSError as error:
        raise CompileError(f"cannot read {path}: {error.strerror}") from None
    if onnx_files.is_onnx(source):
        with from_compiler():
            source = onnx_files.self_contained(source, path)
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return Source(source, bytes(shown).decode(errors="replace"))
