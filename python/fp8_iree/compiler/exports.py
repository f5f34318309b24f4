"""Recognises what `torch.export` gives, without importing PyTorch for any other program."""

import importlib
import io
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from fp8_iree.errors import CompileError

File = str | os.PathLike[str]
#: An export's MLIR, and any function that saves the weights which it lacks.
Imported = tuple[bytes, Callable[[], None] | None]


@runtime_checkable
class ExportedProgram(Protocol):
    """A `torch.export.ExportedProgram`."""

    graph_signature: Any


#: One program, or several by the names that their functions are to have.
Exported = ExportedProgram | Mapping[str, ExportedProgram]


def source_of(program: object, parameters: File | None) -> Imported | None:
    """The MLIR of an export or a .pt2 file, or `None` for any other program.

    With `parameters`, large weights are left out, and a function writes them to that file.
    """
    file = io.BytesIO(program) if isinstance(program, bytes) else program
    if not (isinstance(program, ExportedProgram | Mapping) or _is_pt2(file)):
        if parameters is not None:
            raise CompileError("save_parameters needs what torch.export gives, or a .pt2 file")
        return None
    try:
        sources = importlib.import_module("fp8_iree.torch.exporting.sources")
    except ModuleNotFoundError as error:
        raise CompileError(f"a PyTorch export needs the package {error.name}") from None
    source: Imported = sources.source_of(file, None if parameters is None else Path(parameters))
    return source


def _is_pt2(file: Any) -> bool:
    is_file = isinstance(file, os.PathLike) and Path(file).is_file()
    if not (is_file or isinstance(file, io.BytesIO)):
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/archive_format") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
