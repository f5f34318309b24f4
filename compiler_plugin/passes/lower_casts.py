"""`lower-casts`: FP8 conversions and arithmetic become exact integer code, everywhere."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.formats import FLOAT8, Float8
from compiler_plugin.ir import casts, ops
from compiler_plugin.ir.values import Val
from compiler_plugin.lowering import conversions
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Gpu, Target

#: These move bits without looking at them.
_TRANSPARENT = ("arith.constant", "arith.bitcast", "arith.select")
_RESIZES = ("arith.extf", "arith.truncf", "arith.convertf")


@dataclass(frozen=True)
class LowerCasts(Pass):
    """IREE cannot compile FP8 casts for CUDA, and gets some wrong on the CPU, so it sees none."""

    name = "lower-casts"
    target: Target

    def run(self, module: ir.Operation) -> None:
        for top in ops.children(ops.body(module)):
            encode: Callable[[Val, Float8], Val] = casts.encode
            if top.name == "hal.executable" and isinstance(self.target, Gpu):
                encode = conversions.encoder(self.target)
            for op in ops.walk(top):
                if _computes_on_fp8(op):
                    with ops.before(op):
                        ops.replace(op, _through_f32(op, encode))
            if top.name == "hal.executable":
                conversions.use_native_bf16(top)


def _format(value: ir.Value) -> Float8 | None:
    return FLOAT8.get(ops.element_name(value))


def _computes_on_fp8(op: ir.Operation) -> bool:
    if op.name in _TRANSPARENT or not op.name.startswith(("arith.", "math.")):
        return False
    return any(map(_format, (*op.operands, *op.results)))


def _through_f32(op: ir.Operation, encode: Callable[[Val, Float8], Val]) -> list[ir.Value]:
    """Decode the operands, compute in f32, and round once."""
    operands = [
        casts.decode(Val(each).bitcast("i8"), narrow) if (narrow := _format(each)) else Val(each)
        for each in op.operands
    ]
    if op.name in _RESIZES:
        mode = ops.attributes_of(op).get("roundingmode")
        if mode is not None and mode.value != 0:
            raise ops.error_at(op, "a cast to FP8 can only round to nearest, ties to even")
        values = operands
    else:
        f32 = ops.type_named("f32")
        types = [
            ops.with_element(each.type, f32) if _format(each) else each.type for each in op.results
        ]
        wide = ops.create(op.name, [each.raw for each in operands], types, **ops.attributes_of(op))
        values = list(map(Val, wide.results))

    def narrowed(value: Val, result: ir.Value) -> Val:
        format = _format(result)
        return (
            encode(value, format).bitcast(format.name)
            if format
            else value.to(ops.element_name(result))
        )

    return [narrowed(value, result).raw for value, result in zip(values, op.results, strict=True)]
