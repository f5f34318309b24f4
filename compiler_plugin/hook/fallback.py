"""Prepares a dispatch that gets no kernel for IREE's own code generation."""

import re

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.formats import FLOAT8
from compiler_plugin.hook import bindings
from compiler_plugin.ir import ops
from compiler_plugin.passes import expand_blocks
from compiler_plugin.passes.lower_casts import LowerCasts
from compiler_plugin.passes.store_as_bytes import StoreAsBytes
from compiler_plugin.targets import Target

_FP8_ELEMENT = re.compile(f"({'|'.join(FLOAT8)})(?=>)")


def has_fp8(op: ir.Operation) -> bool:
    values = (value for each in ops.walk(op) for value in (*each.operands, *each.results))
    return any(ops.element_name(value) in FLOAT8 for value in values)


def lower_casts(module: ir.Operation, target: Target) -> None:
    """Leave nothing of FP8 in a variant's module but bytes and exact integer code."""
    for op in ops.walk(module):
        is_named = op.name.startswith("linalg.") and op.name not in (
            "linalg.generic",
            "linalg.fill",
        )
        if is_named and len(op.regions) and has_fp8(op):
            _generalise(op)
    for op in ops.walk(module, "linalg.generic"):
        expand_blocks.gather_in_body(op)
    LowerCasts(target).run(module)
    for subspan in ops.walk(module, bindings.SUBSPAN):
        subspan.result.set_type(ir.Type.parse(_FP8_ELEMENT.sub("i8", str(subspan.result.type))))
    StoreAsBytes().run(module)


def _generalise(op: ir.Operation) -> None:
    """A named op implies its casts. Upstream's pass would also hide each fill from IREE."""
    maps, count = linalg.get_indexing_maps(op), len(op.operands) - len(op.results)
    kept = list(maps[len(maps) - 1].value.results)
    loops = map(ir.AffineDimExpr.get, range(maps[0].value.n_dims))
    kinds = ["parallel" if loop in kept else "reduction" for loop in loops]
    with ops.before(op):
        generic = ops.create(
            "linalg.generic",
            op.operands,
            op.results.types,
            regions=1,
            indexing_maps=maps,
            iterator_types=[ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds],
            operandSegmentSizes=ops.segments(op.operands[:count], op.results),
        )
    ops.body(op).append_to(generic.regions[0])
    ops.replace(op, generic.results)


def widened_matrices(module: ir.Operation) -> list[str]:
    """A warning if FP8 goes back to memory as wider floats: its reader will show no sign of FP8."""
    stored = [op.operands[0].type for op in ops.walk(module, bindings.STORE)]
    is_wide = any(
        each.rank > 1
        and isinstance(each.element_type, ir.FloatType)
        and each.element_type.width > 8
        for each in stored
    )
    reads_fp8 = any(map(has_fp8, ops.walk(module, bindings.LOAD)))
    warning = "FP8 is widened into memory, so a matmul that reads it uses no FP8 instructions"
    return [warning] * (is_wide and reads_fp8)
