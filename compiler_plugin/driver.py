"""Runs the pipeline: from a program's source, through the passes, to a compiled module."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from compiler_plugin import finishing, pipeline
from compiler_plugin.abi import PROCESSORS, REFLECTION_KEY, STAGE, TARGET
from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.backend import PHASES
from compiler_plugin.dialects import marks
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.errors import CompileError
from compiler_plugin.flags import Flags
from compiler_plugin.hook.dispatches import LowerDispatches
from compiler_plugin.inspection import to_text
from compiler_plugin.ir import ops
from compiler_plugin.mapped import Data, written
from compiler_plugin.options import Options
from compiler_plugin.parsing import parsed
from compiler_plugin.passes.describe import Describe
from compiler_plugin.passes.merge import Merge
from compiler_plugin.pipeline import run_passes
from compiler_plugin.spec.problems import Problem
from compiler_plugin.targets import Cpu, Gpu, Target, find_target
from compiler_plugin.targets.devices import Devices

#: Marks a module that takes the pipeline `BY_DISPATCH`.
_BY_DISPATCH = "fp8.by_dispatch"


@contextmanager
def lowered(
    source: Data, name: str, options: Options, stop_after: str | None = None
) -> Iterator[ir.Operation]:
    """Parse a program, and yield it after the whole pipeline or after the stage `stop_after`.

    The output of an earlier stage goes on from there.
    """
    with parsed(source, name) as module:
        options, done = _resumed(module, options)
        passes = pipeline.between(pipeline.stages(options), done, stop_after)
        run_passes(module, passes, options, Path(name).stem.strip("<>"))
        yield module


def _resumed(module: ir.Operation, options: Options) -> tuple[Options, str | None]:
    """Mark a module as being lowered. Give the options to go on with, and the last stage done."""
    attributes, target, flags = ops.attributes_of(module), options.target, options.iree_flags
    if TARGET in attributes and attributes[TARGET].value != target.name:
        other = attributes[TARGET].value
        raise CompileError(f"the program is lowered for {other}, not {target.name}")
    if isinstance(target, Gpu):
        if PROCESSORS in attributes:
            target = replace(target, processors=attributes[PROCESSORS].value)
        module.attributes[PROCESSORS] = ops.attribute(target.processors)
    devices, first = Devices.of(module, flags, target), flags.value("compile-from") or "start"
    done = first if first not in PHASES else attributes[STAGE].value if STAGE in attributes else ""
    # Once stock IREE has wrapped the entry points, only the dispatches can still get kernels.
    is_late = not done and first in PHASES[2:]
    is_by_dispatch = options.single_dispatch or is_late or _BY_DISPATCH in attributes
    options = replace(
        options, target=target, single_dispatch=is_by_dispatch or len(devices.executables) > 1
    )
    if is_late:
        done = pipeline.stages(options)[-1].name
        if first == "abi":
            devices.assign_to(module)
    if options.single_dispatch:
        module.attributes[_BY_DISPATCH] = ir.UnitAttr.get()
    module.attributes[TARGET] = ops.attribute(target.name)
    module.attributes[STAGE] = ops.attribute(done)
    return options, done or None


def named_target(source: Data, name: str, flags: Flags) -> Target | None:
    """Our target for the devices that a program or IREE's flags name, if we have one."""
    # A program that does not speak of devices need not be parsed.
    if not re.search(rb"hal\.device|fp8\.target|\AML\xefR", source):
        source = b""
    with parsed(source, name) as module:
        marked = TARGET in module.attributes and find_target(module.attributes[TARGET].value)
        return Devices.of(module, flags).target or marked or None


def lower(source: Data, name: str, options: Options, stop_after: str | None = None) -> str:
    """The program as MLIR text, after the whole pipeline or after the stage `stop_after`."""
    with lowered(source, name, options, stop_after) as module:
        return to_text(module, options.iree_flags)


def describe(source: Data, name: str, options: Options) -> dict[str, str]:
    """The record that compiling would store for each public function."""
    with lowered(source, name, options, Describe.name) as module:
        return _records(module)


def _records(module: ir.Operation) -> dict[str, str]:
    return {
        op.attributes["sym_name"].value: entry.attr.value
        for op in ops.entry_points(module)
        for entry in ops.attributes_of(op).get("iree.reflection", ())
        if entry.name == REFLECTION_KEY
    }


def problems(source: Data, name: str, options: Options) -> list[Problem]:
    """The problem of each quantised matmul, as the pass `select` would see it."""
    with lowered(source, name, options, Merge.name) as module:
        return [problem_of(matmul) for _, matmul in matmuls_in(module)]


def compile(
    source: Data,
    name: str,
    options: Options,
    dump_to: Path | None = None,
    on_records: Callable[[dict[str, str]], None] = lambda _: None,
) -> Data:
    """Compile a program to a .vmfb, or to whatever IREE's flags ask for in its place.

    `dump_to` receives the kernels' PTX or AMD assembly. `on_records` gets what `describe` gives.
    """
    flags = options.iree_flags
    last = next((stage for stage in flags.values("compile-to")[-1:] if stage not in PHASES), None)
    with lowered(source, name, options, last) as module:
        on_records(_records(module))
        if last and not flags.is_on("emit-mlir-bytecode"):
            return to_text(module, flags).encode()
        program, is_known_slow = written(module.write_bytecode), marks.has_slow_matmul(module)
        is_by_dispatch = _BY_DISPATCH in module.attributes
    if last:
        return program
    flags = finishing.left_to_iree(options, dump_to)
    if is_by_dispatch:
        return finishing.by_dispatch(program, options, flags)
    if isinstance(options.target, Cpu):
        return finishing.for_cpu(program, options, *flags)
    return finishing.for_gpu(program, options, flags, is_known_slow)


def hook(source: bytes, options: Options) -> tuple[str, list[str]]:
    """Lower one of stock IREE's executables, and give it with the warnings about it."""
    with parsed(source, "<executable>") as module, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        run_passes(module, (LowerDispatches,), options)
        return module.get_asm(enable_debug_info=True), [str(warning.message) for warning in caught]
