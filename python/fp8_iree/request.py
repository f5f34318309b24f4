"""Turns what a caller passed into exactly what the compiler needs."""

import inspect
import os
import warnings
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from compiler_plugin.importing import onnx_files
from compiler_plugin.options import Options
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import TARGETS, Cpu, Target, find_target, notice_for
from fp8_iree import devices, hardware, tuning_store, workers
from fp8_iree.errors import CompileError, DeviceError, from_compiler

Mlir = str | bytes | os.PathLike[str]

MOST_SOURCE_BYTES = 8 << 30


@dataclass(frozen=True)
class Request:
    source: bytes
    #: What locations call the source.
    name: str
    options: Options

    @staticmethod
    def of(
        mlir: Mlir, target: str | None, device: str | None, options: dict[str, Any]
    ) -> "Request":
        return Request(*read_source(mlir), resolve_options(target, device, options))

    def run(self, function: str, *more: Any) -> Any:
        """Call the compiler's `function(source, name, options, *more)` in a worker process."""
        return workers.run(function, self.source, self.name, self.options, *more)


def resolve_options(target: str | None, device: str | None, options: dict[str, Any]) -> Options:
    """What was asked for, with this machine's defaults for the rest."""
    known = list(inspect.signature(_options).parameters)[1:]
    if unknown := options.keys() - set(known):
        raise CompileError(f"unknown option '{min(unknown)}'; the options are {', '.join(known)}")
    with from_compiler():
        return _options(_target(target, device), **options)


def read_program(file: BinaryIO) -> bytes:
    """A file's size is known beforehand, and a pipe's only as it is read."""
    size, pieces = os.fstat(file.fileno()).st_size, []
    while size <= MOST_SOURCE_BYTES and (piece := file.read(max(size, 1 << 24))):
        pieces.append(piece)
        size = max(size, sum(map(len, pieces)))
    if size > MOST_SOURCE_BYTES:
        raise CompileError(
            f"a program may have at most {MOST_SOURCE_BYTES >> 30} GiB; make its weights parameters"
        )
    return b"".join(pieces)


def read_source(mlir: Mlir) -> tuple[bytes, str]:
    """The program, and what locations call it."""
    if isinstance(mlir, bytes):
        return mlir, "<mlir>"
    if isinstance(mlir, str):
        if mlir.endswith((".mlir", ".mlirbc", ".onnx")) and "\n" not in mlir:
            raise CompileError(f"a string is taken as MLIR text; for a file, pass Path({mlir!r})")
        return mlir.encode(), "<mlir>"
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
    return source, bytes(shown).decode(errors="replace")


@cache
def _give_notice(target: str) -> None:
    """Once a process, whatever the warning filters."""
    if notice := notice_for(target):
        warnings.warn(notice, stacklevel=5)


def _target(name: str | None, device: str | None) -> Target:
    if name is not None:
        _give_notice(name)
        return find_target(name)
    gpu = devices.find_gpu(device or devices.default_name())
    if gpu is None:
        return Cpu()
    if target := devices.target_of(gpu):
        return target
    supported = ", ".join(each.name for each in TARGETS)
    raise DeviceError(
        f"there is no target for {gpu.name} ({gpu.architecture}); there are {supported}"
    )


def _options(
    target: Target,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    config: str | None = None,
    processors: int | None = None,
    cpu: str | None = None,
    repack: bool = True,
) -> Options:
    if accumulate not in ("precise", "fast"):
        raise CompileError(f"accumulate must be 'precise' or 'fast', not {accumulate!r}")
    mode: Any = accumulate
    if isinstance(target, Cpu):
        if config is not None:
            raise CompileError("config pins a GPU kernel, and the target is the CPU")
        if cpu not in (None, "generic", *hardware.X86_LEVELS):
            raise CompileError(f"cpu must be generic or one of {', '.join(hardware.X86_LEVELS)}")
        return Options(
            replace(target, model=cpu or hardware.cpu_models()[-1]), mode, bool(batch_invariant)
        )

    if processors is None:
        # Cards of one architecture differ in size, and a persistent grid must not exceed its card.
        local = [gpu for gpu in hardware.local_gpus() if devices.target_of(gpu) == target]
        processors = local[0].processors if local else target.processors
    if not isinstance(processors, int) or processors < 1:
        raise CompileError(f"processors must be a positive integer, not {processors!r}")
    target = replace(target, processors=processors)
    pinned = None if config is None else KernelConfig.parse(str(config))
    tuned = {} if pinned else tuning_store.load(target)
    return Options(target, mode, bool(batch_invariant), pinned, tuned, repack=bool(repack))
