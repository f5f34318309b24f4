"""Puts kernels in the place of an export and its function.

The host launches the export by name, with a layout and a workload that are already fixed. Several
kernels become a chain of exports, each of which falls back on the next unless its condition holds.
"""

from collections.abc import Sequence

from iree.compiler import ir

from compiler_plugin.hook import bindings
from compiler_plugin.hook.launches import Launch
from compiler_plugin.hook.scalars import Recomputer
from compiler_plugin.ir import ops
from compiler_plugin.ir.control import all_of
from compiler_plugin.ir.values import Val
from compiler_plugin.targets import Gpu

EXPORT = "hal.executable.export"


def replace(
    export: ir.Operation,
    function: ir.Operation,
    launches: Sequence[Launch],
    assertions: Sequence[ir.Operation],
    target: Gpu,
) -> None:
    """Replace `export` and `function` by the launches' kernels. A failure changes neither."""
    name = export.attributes["sym_name"].value
    names = [name, *(f"{name}_{number}" for number in range(1, len(launches)))]
    exports, modules = [], []
    for launch, name, fallback in zip(launches, names, [*names[1:], None], strict=True):
        exports.append(_export(launch, export, name, fallback, assertions))
        modules.append(_kernel(launch, name))

    for op in exports:
        op.move_before(export)
    for op in (op for module in modules for op in ops.children(ops.body(module))):
        op.move_before(function)
    module = function.parent
    export.erase()
    function.erase()
    if target.driver == "cuda" and len(launches) > 1:
        _pool_shared_memory(module)
    for ordinal, op in enumerate(ops.walk(module.parent, EXPORT)):
        op.attributes["ordinal"] = ops.integer_attribute(ordinal, "index")


def _export(
    launch: Launch,
    model: ir.Operation,
    name: str,
    fallback: str | None,
    assertions: Sequence[ir.Operation],
) -> ir.Operation:
    (own,) = ops.walk(launch.executable, EXPORT)
    chain = {"condition_fallback": ir.FlatSymbolRefAttr.get(fallback)} if fallback else {}
    types = list(ops.body(model).arguments.types)
    with ops.before(own):
        layout = model.attributes["layout"]
        export = ops.create(EXPORT, regions=2, sym_name=name, layout=layout, **chain)
        with ops.inside(export.regions[0], *types) as (device, *workload):
            on_host = Recomputer(workload)
            for assertion in assertions:
                ops.copy(assertion, [on_host(assertion.operands[0])])
            grid = ops.inline(ops.body(own), [device, *map(on_host, launch.workload)])
            ops.create("hal.return", grid)
        if fallback:
            with ops.inside(export.regions[1], *types) as (_, *workload):
                on_host = Recomputer(workload)
                tests = [Val(on_host(test)) ^ int(not holds) for test, holds in launch.conditions]
                condition = all_of(*tests)
                assert condition is not None
                ops.create("hal.return", [condition.raw])
    return export


def _kernel(launch: Launch, name: str) -> ir.Operation:
    """The kernel's module, changed to take its arguments from the dispatch's interface."""
    (function,) = ops.walk(launch.executable, "func.func")

    for op in ops.walk(function, "hal.interface.constant.load", bindings.SUBSPAN):
        if op.name == bindings.SUBSPAN:
            launch.places[op.attributes["binding"].value].bind(op)
        else:
            with ops.before(op):
                ops.replace(op, [Recomputer()(launch.words[op.attributes["ordinal"].value])])
    # IREE links all executables into one module, and only the exports' names differ between them.
    module = function.parent
    for op in ops.children(ops.body(module)):
        old = op.attributes["sym_name"].value
        new = name + old.removeprefix(launch.executable.attributes["sym_name"].value)
        ir.SymbolTable.replace_all_symbol_uses(old, new, function)
        ir.SymbolTable.set_symbol_name(op, new)
    return module


def _pool_shared_memory(module: ir.Operation) -> None:
    """Make a module's kernels share one allocation of shared memory.

    For CUDA, IREE would give every function the sum of what all in its module allocate.
    """
    allocations = ops.walk(module, "memref.alloc")
    type = max((op.result.type for op in allocations), key=lambda memref: memref.shape[0])
    with ir.InsertionPoint.at_block_begin(ops.body(module)), module.location:
        ops.create("memref.global", sym_name="shared", sym_visibility="private", type=type)
    for op in allocations:
        with ops.before(op):
            name = ir.FlatSymbolRefAttr.get("shared")
            ops.replace(op, ops.create("memref.get_global", [], [type], name=name).results)
