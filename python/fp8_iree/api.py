"""The functions that users call. docs/api.md describes the options."""

import io
import os
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from compiler_plugin.targets import TARGETS
from fp8_iree.compiler import explanation
from fp8_iree.compiler.reading import Mlir
from fp8_iree.compiler.request import Request
from fp8_iree.errors import DeviceError, LoadError, from_compiler
from fp8_iree.runtime import devices
from fp8_iree.runtime.parameters import Sources
from fp8_iree.runtime.program import Program

VMFB_MAGIC = b"PK"


def compile(
    mlir: Mlir,
    target: str | None = None,
    *,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
    **options: Any,
) -> Program:
    """Compile a program, or take it from the cache.

    Args:
        mlir: MLIR text; bytes of text, bytecode or an ONNX model; or a file's `Path`. It may be
            linalg or an exported model. It may also be what `torch.export.export` gives, or a
            dictionary of those by function name.
        target: One of `targets()`, or a card's name. It defaults to the one that `iree_flags` or
            the program name, or else to the local GPU, or else to `cpu`.
        device: `cpu`, `cuda[:N]`, `hip[:N]` or `sim`. It defaults to the first card that the
            target suits.
        function: What a call runs. It defaults to the only public function, or else `main`.
        parameters: The archives or arrays of the weights that the program names.
        **options: `accumulate`, `batch_invariant`, `repack`, `tensor_memory`, `config`,
            `processors`, `cpu`, `iree_flags`, `passes` or `save_parameters`.
    """
    parameters = options.get("save_parameters") if parameters is None else parameters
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
    if devices.is_simulator(device):
        with from_compiler():
            from fp8_iree.check.sim.program import SimulatedProgram

        return SimulatedProgram(request, function, partial(vmfb_for, request), parameters)
    vmfb = vmfb_for(request)
    del request  # and with it a copy of the weights
    return Program(vmfb, device, function, parameters)


def vmfb_for(request: Request) -> bytes:
    return request.module(partial(request.run, "compiler_plugin.driver:compile"))


def compile_and_run(
    mlir: Mlir,
    *inputs: Any,
    target: str | None = None,
    device: str | None = None,
    function: str | None = None,
    parameters: Sources | None = None,
    **options: Any,
) -> Any:
    """Compile as `compile` does, and call the program once. This gives an array, or a tuple."""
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
    """Open a module that `Program.save` wrote. The other arguments are those of `compile`."""
    try:
        vmfb = Path(path).read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    program = load_vmfb(vmfb, str(path), device, function, parameters)
    program.warn_of_slow_paths()
    return program


def load_vmfb(
    vmfb: bytes, name: str, device: str | None, function: str | None, parameters: Sources | None
) -> Program:
    if devices.is_simulator(device):
        raise DeviceError(
            f"cannot simulate {name}, whose kernels are machine code; "
            "compile its MLIR with device 'sim'"
        )
    try:
        return Program(_undamaged(vmfb), device, function, parameters)
    except LoadError as error:
        raise LoadError(f"{name}: {error}") from None


def _undamaged(vmfb: bytes) -> bytes:
    """Check a module's ZIP checksums, which IREE does not read. Damaged code would crash it."""
    if vmfb.startswith(VMFB_MAGIC):
        try:
            damaged = zipfile.ZipFile(io.BytesIO(vmfb)).testzip()
        except Exception as error:  # a bad offset or method of compression has its own kind
            raise LoadError(f"not a whole IREE module: {error}") from None
        if damaged is not None:
            raise LoadError(f"not a whole IREE module: the checksum of {damaged} is wrong")
    return vmfb


def lower(
    mlir: Mlir, target: str | None = None, *, stop_after: str | None = None, **options: Any
) -> str:
    """Give MLIR that `iree-compile` takes with no flags, or the IR after the stage `stop_after`.

    Every function that takes a program also takes that IR, and goes on from there.
    """
    request = Request.of(mlir, target, None, options)
    text = str(request.run("compiler_plugin.driver:lower", stop_after))
    if request.save_parameters:
        request.save_parameters()
    return text


def explain(mlir: Mlir, target: str | None = None, **options: Any) -> str:
    """Describe each matmul's instruction, tile and fused ops, or why it was left to IREE."""
    return explanation.render(explanation.signatures(Request.of(mlir, target, None, options)))


def targets() -> tuple[str, ...]:
    """The names of the supported targets."""
    return tuple(target.name for target in TARGETS)
