"""The functions that users call. docs/api.md describes the options."""

import io
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

from compiler_plugin.targets import TARGETS
from fp8_iree import cache, devices, explanation
from fp8_iree.errors import DeviceError, LoadError, from_compiler
from fp8_iree.parameters import Sources
from fp8_iree.program import Program
from fp8_iree.request import Mlir, Request


def compile(
    mlir: Mlir,
    target: str | None = None,
    *,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
    **options: Any,
) -> Program:
    """Compile MLIR text, or a `Path`'s file. The target defaults to the local GPU, else `cpu`."""
    program = compile_request(
        Request.of(mlir, target, device, options), device, function, parameters
    )
    program.warn_of_slow_paths()
    return program


def compile_request(
    request: Request,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
) -> Program:
    def build() -> bytes:
        with from_compiler():
            from compiler_plugin import driver

            return driver.compile(request.source, request.name, request.options)

    def fetch() -> bytes:
        return cache.fetch((request.name, request.options), request.source, build)

    if devices.is_simulator(device):
        with from_compiler():
            from fp8_iree.sim.program import SimulatedProgram

        return SimulatedProgram(request, function, fetch, parameters)
    return Program(fetch(), device, function, parameters)


def compile_and_run(
    mlir: Mlir,
    *inputs: Any,
    target: str | None = None,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
    **options: Any,
) -> Any:
    """Compile, or take from the cache, and call once. Gives an array, or a tuple of them."""
    program = compile(
        mlir, target, device=device, function=function, parameters=parameters, **options
    )
    return program(*inputs)


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
) -> Program:
    """The program that `Program.save` wrote. This needs IREE's runtime, and not its compiler."""
    if devices.is_simulator(device):
        raise DeviceError(
            f"cannot simulate {path}, whose kernels are machine code; "
            "compile its MLIR with device 'sim'"
        )
    try:
        program = Program(_undamaged(Path(path).read_bytes()), device, function, parameters)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None
    program.warn_of_slow_paths()
    return program


def _undamaged(vmfb: bytes) -> bytes:
    """A module is a ZIP file, whose checksums IREE does not read. Damaged code would crash it."""
    if vmfb.startswith(b"PK"):
        try:
            damaged = zipfile.ZipFile(io.BytesIO(vmfb)).testzip()
        except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError, zlib.error) as error:
            raise LoadError(f"not a whole IREE module: {error}") from None
        if damaged is not None:
            raise LoadError(f"not a whole IREE module: the checksum of {damaged} is wrong")
    return vmfb


def lower(
    mlir: Mlir, target: str | None = None, *, stop_after: str | None = None, **options: Any
) -> str:
    """Self-contained MLIR that `iree-compile` takes with no flags, or the IR after one stage."""
    request = Request.of(mlir, target, None, options)
    with from_compiler():
        from compiler_plugin import driver

        return driver.lower(request.source, request.name, request.options, stop_after)


def explain(mlir: Mlir, target: str | None = None, **options: Any) -> str:
    """For each matmul: its instruction, its tile and what was fused, or why it was left to IREE."""
    return explanation.render(explanation.signatures(Request.of(mlir, target, None, options)))


def targets() -> tuple[str, ...]:
    """The names of the supported targets."""
    return tuple(target.name for target in TARGETS)
