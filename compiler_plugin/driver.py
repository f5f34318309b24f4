"""Runs the pipeline: parses a program, applies passes, and hands the result to `iree-compile`."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from iree.compiler import ir

from compiler_plugin import report
from compiler_plugin.abi import REFLECTION_KEY
from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.backend import FOR_THE_CPU, SERIAL_REDUCTIONS, iree_compile
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.errors import CompileError
from compiler_plugin.importing import parameter_names, sources
from compiler_plugin.ir import ops
from compiler_plugin.options import Options
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.describe import Describe
from compiler_plugin.passes.merge import Merge
from compiler_plugin.pipeline import CPU_EXECUTABLES, stages
from compiler_plugin.spec.problems import Problem
from compiler_plugin.targets import Cpu

#: Begins the section that ends MLIR's text form, and that holds the weights.
_RESOURCES = b"\n{-#"


@contextmanager
def _diagnostics_as_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        if first is None:
            raise CompileError(str(error)) from None
        raise CompileError(
            first.message, ops.describe_location(_named(first.location, name))
        ) from None


@contextmanager
def parsed(source: bytes, name: str) -> Iterator[ir.Operation]:
    """Parse MLIR text, bytecode or ONNX, and yield the module with its context current."""
    with ir.Context() as context, ir.Location.unknown(), _diagnostics_as_errors(name):
        context.allow_unregistered_dialects = True
        context.enable_multithreading(False)
        context.load_all_available_dialects()
        module = sources.parse(source)
        for op in ops.walk(module.operation):
            op.location = _named(op.location, name)
        sources.refuse_recursion(module.operation)
        parameter_names.escape_all(module.operation)
        yield module.operation


def _named(location: ir.Location, name: str) -> ir.Location:
    """Put the file's name in a location.

    The bindings' parser calls every file "-", and starts an implicit module at line 0.
    """
    if location.typeid != ir.FileLineColLoc.static_typeid:
        return location
    position = ir.FileLineColLoc(location)
    file = name if position.filename == "-" else position.filename
    line, column = (position.start_line, position.start_col) if position.start_line else (1, 1)
    return ir.Location.file(file, line, column)


def run_passes(module: ir.Operation, passes: Sequence[type[Pass]], options: Options) -> None:
    for stage in passes:
        stage.configured(options).run(module)
        module.verify()


def lower(source: bytes, name: str, options: Options, stop_after: str | None = None) -> str:
    """The program as MLIR text, after the whole pipeline or after the stage `stop_after`."""
    passes = stages(options.target, stop_after)
    with parsed(source, name) as module:
        run_passes(module, passes, options)
        return str(module.get_asm())


def describe(source: bytes, name: str, options: Options) -> dict[str, str]:
    """The record that compiling would store for each public function."""
    with parsed(source, name) as module:
        run_passes(module, stages(options.target, Describe.name), options)
        tables = {
            op.attributes["sym_name"].value: op.attributes["iree.reflection"]
            for op in ops.entry_points(module)
        }
        return {function: table[REFLECTION_KEY].value for function, table in tables.items()}


def problems(source: bytes, name: str, options: Options) -> list[Problem]:
    """The problem of each quantised matmul, as the pass `select` would see it."""
    with parsed(source, name) as module:
        run_passes(module, stages(options.target, Merge.name), options)
        return [problem_of(matmul) for _, matmul in matmuls_in(module)]


def compile(source: bytes, name: str, options: Options, dump_to: Path | None = None) -> bytes:
    """Compile a program to a .vmfb. `dump_to` receives the kernels' PTX or AMD assembly."""
    with parsed(source, name) as module:
        run_passes(module, stages(options.target), options)
        lowered, is_known_slow = to_bytecode(module), report.has_slow_matmul(module)
    dumped = ("binaries", "intermediates") if dump_to else ()
    flags = [f"--iree-hal-dump-executable-{kind}-to={dump_to}" for kind in dumped]
    if isinstance(options.target, Cpu):
        return compile_for_cpu(lowered, options, *flags)
    try:
        return iree_compile(lowered, *flags)
    except CompileError:
        if not is_known_slow:
            raise
        return iree_compile(lowered, *flags, *SERIAL_REDUCTIONS)


def compile_for_cpu(lowered: bytes, options: Options, *flags: str) -> bytes:
    """A .vmfb from the pipeline's output. IREE pauses for our passes on its executables."""
    # As text, since bytecode loses the resources that IREE has packed into its own attributes.
    pause = "--compile-to=executable-targets", "--mlir-print-debuginfo"
    text, marker, resources = iree_compile(lowered, *pause, *flags, *FOR_THE_CPU).partition(
        _RESOURCES
    )
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(text).operation
        run_passes(module, CPU_EXECUTABLES, options)
        code, _, _ = module.get_asm(binary=True, enable_debug_info=True).partition(_RESOURCES)
    mended = code + marker + resources
    return iree_compile(mended, "--compile-from=executable-targets", *flags, *FOR_THE_CPU)


def to_bytecode(module: ir.Operation) -> bytes:
    buffer = io.BytesIO()
    module.write_bytecode(buffer)
    return buffer.getvalue()
