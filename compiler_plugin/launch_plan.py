"""Builds a launch plan, for runtimes other than IREE's: kernels, and the code to launch them.

Both are read from the module as IREE has scheduled it, so the choice of kernel, the grids and the
arguments are those of the .vmfb. docs/formats.md describes the result.
"""

import base64
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, stream

from compiler_plugin import driver, launch_data, parsing, progress
from compiler_plugin.abi import INTO_SUFFIX, LAUNCH_PLAN_VERSION, REFLECTION_KEY
from compiler_plugin.backend import iree_compile
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops
from compiler_plugin.ir.memory import GLOBAL
from compiler_plugin.options import Options
from compiler_plugin.targets import Gpu

_MAIN, _INITIALIZER = "main", "util.initializer"
#: The phase of IREE at which the module is read. Kernels are in the LLVM dialect by then, and the
#: host's work is still `stream` commands.
_PHASE = "executable-targets"
#: Without this, IREE gives a dynamic dispatch on AMD several kernels, and chooses as it launches.
_ONE_EXPORT = "--iree-rocm-specialize-dispatches=false"
_INTEGERS = (ir.IntegerAttr, ir.BoolAttr)

#: The ops that a plan leaves out. All work goes to one stream, in order, so waiting has nothing to
#: do.
_WITHOUT_EFFECT = (
    "hal.buffer_view.assert",
    "hal.element_type",
    "hal.encoding_type",
    "stream.file.constant",
    "stream.resource.dealloca",
    "stream.timepoint.immediate",
    "stream.timepoint.join",
    "stream.yield",
    "util.buffer.constant",
)
#: The ops of which each result is the operand in the same position.
_FORWARDING = (
    "stream.tensor.import",
    "stream.timepoint.await",
    "util.assume.int",
    "util.optimization_barrier",
)


def build(source: bytes, name: str, options: Options) -> dict[str, Any]:
    """Compile a program, and give the launch plan of its function `main`."""
    if isinstance(target := options.target, Gpu) and target.has_dependent_launch:
        options = replace(options, target=replace(target, overlaps_launches=True))
    with driver.lowered(source, name, options) as module:
        record = _keep_only_in_place_main(module)
        slices = launch_data.pass_slices_apart(*ops.entry_points(module))
        lowered = parsing.to_bytecode(module)
    scheduled = iree_compile(lowered, f"--compile-to={_PHASE}", _ONE_EXPORT, "--emit-mlir-bytecode")
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as pool:
        # Unlinked, a kernel is assembled only if it is launched.
        phases = f"--compile-from={_PHASE}", "--compile-to=hal", "--iree-hal-link-executables=false"
        dump = f"--iree-hal-dump-executable-binaries-to={directory}"
        serialising = pool.submit(iree_compile, scheduled, *phases, dump)
        with parsing.parsed(scheduled, name) as module:
            ops.run_upstream(module, "lower-affine")
            exports = {_symbol(op): op for op in ops.walk_symbols(module, "hal.executable.export")}
            kernels = {name: _kernel(op) for name, op in exports.items()}
            setup = [_HostCode(op, exports).blocks for op in ops.walk_host(module, _INITIALIZER)]
            (main,) = ops.entry_points(module)
            blocks = _HostCode(main, exports).blocks
            progress.enter("iree-compile")
            serialising.result()
            for symbol, export in exports.items():
                kernels[symbol] |= _code(export.parent, Path(directory))
    parts = {"kernels": kernels, "slices": slices, "setup": setup, "blocks": blocks}
    return {"version": LAUNCH_PLAN_VERSION, "record": record, **parts}


def _symbol(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def _keep_only_in_place_main(module: ir.Operation) -> str:
    """Make `main$into` the only entry point, named `main`, and give `main`'s record."""
    functions = {_symbol(op): op for op in ops.entry_points(module)}
    if _MAIN + INTO_SUFFIX not in functions:
        raise CompileError(f"a launch plan needs a function '{_MAIN}' that returns only tensors")
    record = str(functions[_MAIN].attributes["iree.reflection"][REFLECTION_KEY].value)
    in_place = functions.pop(_MAIN + INTO_SUFFIX)
    for function in functions.values():
        function.erase()
    in_place.attributes["sym_name"] = ops.attribute(_MAIN)
    return record


def _kernel(export: ir.Operation) -> dict[str, Any]:
    variant, attributes = export.parent, ops.attributes_of(export)
    for variable in ops.walk_symbols(variant, "llvm.mlir.global"):
        is_state = variable.attributes["addr_space"].value == GLOBAL
        # A workgroup locks its slot of the tensor maps, so launches that overlap may share them.
        if is_state and not _symbol(variable).endswith("tensor_maps"):
            raise CompileError(f"launches on two streams would share {_symbol(variable)}")
    shared = attributes.get("workgroup_local_memory")
    return {
        "entry": re.sub(r"\W", "_", _symbol(export)),
        "threads": [size.value for size in attributes["workgroup_size"]],
        "shared_bytes": 0 if shared is None else shared.value,
        "overlaps": bool(ops.walk(variant, "nvvm.griddepcontrol")),
    }


def _code(variant: ir.Operation, dumped: Path) -> dict[str, str]:
    """A kernel's PTX, or on AMD its code object, from the file that IREE has dumped."""
    stem = dumped / f"module_{_symbol(variant.parent)}_{_symbol(variant)}"
    if "rocm" in str(variant.attributes["target"]):
        return {"hsaco": base64.b64encode(Path(f"{stem}.hsaco").read_bytes()).decode()}
    return {"ptx": Path(f"{stem}.ptx").read_text()}


def _bits(value: ir.Value) -> int:
    return int(value.type.width) if isinstance(value.type, ir.IntegerType) else 64


class _HostCode:
    """A function as blocks of steps on numbered integers. A buffer is its address."""

    def __init__(self, function: ir.Operation, exports: dict[str, ir.Operation]) -> None:
        self._exports, self._module = exports, function.parent
        self._numbers: dict[ir.Value, int] = defaultdict(count().__next__)
        self._source = list(function.regions[0])
        self._arguments = list(self._source[0].arguments)
        self._numbered(self._arguments)
        self.blocks: list[list[dict[str, Any]]] = []
        for block in self._source:
            self.blocks.append([])
            self._translate_all(block)

    def _numbered(self, values: Sequence[ir.Value]) -> list[int]:
        return [self._numbers[value] for value in values]

    def _emit(
        self, op: str, operands: Sequence[ir.Value], results: Sequence[ir.Value] = (), **fields: Any
    ) -> None:
        step = {"op": op, "in": self._numbered(operands), "out": self._numbered(results)}
        self.blocks[-1].append(step | fields)

    def _move(self, sources: Sequence[ir.Value], targets: Sequence[ir.Value]) -> None:
        pairs = [
            (source, target)
            for source, target in zip(sources, targets, strict=False)
            if str(target.type) != "!stream.timepoint"
        ]
        if pairs:
            self._emit("move", *zip(*pairs, strict=True))

    def _translate_all(self, block: ir.Block) -> None:
        for op in ops.children(block):
            if op.name in _FORWARDING:
                self._move(op.operands, op.results)
            elif op.name.startswith("stream.cmd."):
                self._translate_command(op.opview)
            elif op.name not in _WITHOUT_EFFECT:
                self._translate(op)

    def _translate(self, op: ir.Operation) -> None:
        operands, results = list(op.operands), list(op.results)
        match op.name.split(".", 1):
            case ["arith", "constant"] if isinstance(op.attributes["value"], _INTEGERS):
                value = int(op.attributes["value"].value) % (1 << _bits(op.result))
                self._emit("constant", [], results, value=value)
            case ["arith", "cmpi"]:
                predicate = arith.CmpIPredicate(op.attributes["predicate"].value).name
                self._emit(predicate, operands, results, bits=[_bits(operands[0]), 1])
            case ["arith", name] | ["util", "align" as name] if operands:
                self._emit(name, operands, results, bits=[_bits(operands[0]), _bits(op.result)])
            case ["hal", "buffer_view.dim"]:
                argument, axis = self._arguments.index(operands[0]), op.attributes["index"].value
                self._emit("dim", [], results, argument=argument, axis=axis)
            case ["stream", "resource.alloca" | "resource.alloc"]:
                self._emit("allocate", operands[:1], results[:1])
            case ["stream", "resource.try_map"]:  # fails, so that the constants are written
                for result in results:
                    self._emit("constant", [], [result], value=0)
            case ["stream", "file.read"]:
                constant, _, start, _ = operands[0].owner.operands
                data = base64.b64encode(launch_data.serialise(constant.owner.attributes["value"]))
                _, offset, target, _, target_offset, size, *_ = operands
                self._emit(
                    "write", [target, target_offset, start, offset, size], data=data.decode()
                )
            case ["util", "global.load" | "global.store"]:
                self._translate_global(op)
            case ["stream", "resource.subview"]:
                self._emit(
                    "addi", [op.opview.source, op.opview.source_offset], results, bits=[64] * 2
                )
            case ["stream", "tensor.export"]:
                self._emit("result", [op.opview.source, op.opview.source_size])
            case ["cf", "assert"]:
                self._emit("assert", operands, message=op.attributes["msg"].value)
            case ["cf", "br"]:
                self._jump(op.successors[0], operands)
            case ["cf", "cond_br"]:
                _, if_true, _ = op.attributes["operandSegmentSizes"]
                self._jump(op.successors[0], operands[1 : 1 + if_true], operands[:1])
                self._jump(op.successors[1], operands[1 + if_true :])
            case ["util", "return"]:
                pass
            case _:
                raise ops.error_at(op, f"a launch plan cannot hold {op.name}")

    def _translate_global(self, op: ir.Operation) -> None:
        name, value = op.attributes["global"].value, (op.operands or op.results)[0]
        attributes = ops.attributes_of(ir.SymbolTable(self._module)[name].operation)
        initial = attributes.get("initial_value")
        if isinstance(value.type, ir.FloatType):
            raise ops.error_at(
                op, f"a launch plan cannot hold the scalar '{name}'; make it a tensor"
            )
        if str(value.type) != "!stream.timepoint":
            first = (
                int(initial.value) % (1 << _bits(value)) if isinstance(initial, _INTEGERS) else 0
            )
            step = op.name.rpartition(".")[2]
            self._emit(step, list(op.operands), list(op.results), name=name, initial=first)

    def _jump(
        self, block: ir.Block, passed: Sequence[ir.Value], condition: Sequence[ir.Value] = ()
    ) -> None:
        # The blocks form no cycle, so setting the arguments of one that is not taken is harmless.
        self._move(passed, block.arguments)
        self._emit("jump", condition, block=self._source.index(block))

    def _translate_command(self, op: Any) -> None:
        match op:
            case stream.CmdExecuteOp() | stream.CmdConcurrentOp() | stream.CmdSerialOp():
                self._move(op.operands, ops.body(op).arguments)
                self._translate_all(ops.body(op))
            case stream.CmdFillOp():
                operands = [op.target, op.target_offset, op.target_length, op.value]
                self._emit("fill", operands, width=_bits(op.value) // 8)
            case stream.CmdCopyOp():
                places = [op.target, op.target_offset, op.source, op.source_offset]
                self._emit("copy", [*places, op.length])
            case stream.CmdDispatchOp():
                kernel = op.entry_points[0].value[-1]
                grid = ops.body(self._exports[kernel])
                self._move(op.workload, list(grid.arguments)[1:])
                *computation, counts = ops.children(grid)
                for grid_op in computation:
                    self._translate(grid_op)
                operands = [*counts.operands, *op.resources, *op.resource_offsets]
                words = list(op.uniform_operands)
                self._emit("launch", operands + words, kernel=kernel, buffers=len(op.resources))
            case _:
                raise ops.error_at(op, f"a launch plan cannot hold {op.name}")
