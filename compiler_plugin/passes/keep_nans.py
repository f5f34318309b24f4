"""`keep-nans`: works around IREE's CUDA `maximumf` and `minimumf`, which drop a NaN."""

import math
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.floats import ordered_bits
from compiler_plugin.ir.values import Val, apply, constant
from compiler_plugin.matching.tracing import Generic
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Target

#: For each op: the integer op that does its work on ordered keys, the key of a NaN, and its
#: identity.
_ON_KEYS = {
    "arith.maximumf": ("arith.maxsi", 2**31 - 1, -math.inf),
    "arith.minimumf": ("arith.minsi", -(2**31), math.inf),
}


@dataclass(frozen=True)
class KeepNans(Pass):
    """Write `maximumf` and `minimumf` so that a NaN among their operands is their result."""

    name = "keep-nans"
    target: Target

    def run(self, module: ir.Operation) -> None:
        for executable in ops.walk_symbols(module, "hal.executable"):
            for op in ops.walk(executable, *_ON_KEYS):
                with ops.before(op):
                    ops.replace(op, [_as_intrinsic(op).raw])
        if self.target.driver == "cuda":
            for op in filter(_is_combiner, ops.walk_host(module, *_ON_KEYS)):
                _reduce_keys(op)
            for op in ops.walk_host(module, *_ON_KEYS):
                with ops.before(op):
                    left, right = map(Val, op.operands)
                    kept = _either_nan(left, right).select(math.nan, apply(op.name, left, right))
                    ops.replace(op, [kept.raw])


def _as_intrinsic(op: ir.Operation) -> Val:
    """The op as an LLVM intrinsic.

    That is only for our kernels, since IREE's own code generation cannot vectorise it.
    """
    name = op.name.replace("arith.", "llvm.intr.").removesuffix("f")
    wide = apply(name, *(Val(operand).to("f32") for operand in op.operands))
    is_wide = wide.type == op.result.type
    return wide if is_wide else apply("llvm.fptrunc", wide, type=op.result.type)


def _either_nan(left: Val, right: Val) -> Val:
    return Val(arith.cmpf(arith.CmpFPredicate.UNO, left.raw, right.raw))


def _is_combiner(op: ir.Operation) -> bool:
    """Whether `op` is all that a reduction of one result does with its running value.

    That value must fit in a key of 32 bits.
    """
    generic = ops.element_name(op.result) != "f64" and Generic.of(op.parent)
    if not generic or generic.is_elementwise or len(generic.op.results) > 1:
        return False
    running, terminator = op.block.arguments[generic.input_count], ops.children(op.block)[-1]
    return ops.users(running) == [op] and ops.users(op.result) == [terminator]


def _reduce_keys(combiner: ir.Operation) -> None:
    """Make a reduction one of integer keys, which keeps NaNs and which IREE still recognises."""
    reduction, name, element = combiner.parent, combiner.name, ops.element_name(combiner.result)
    (*_, initial), (*_, running) = reduction.operands, combiner.block.arguments
    (term,) = (Val(operand) for operand in combiner.operands if operand != running)
    on_keys, nan_key, identity = _ON_KEYS[name]
    uses = ops.uses(reduction.result)

    with ops.before(reduction):
        start, shape = (
            ordered_bits(constant(identity, "f32").bitcast("i32")),
            tensors.shape_of(initial),
        )
        keys = linalg.fill(start.raw, outs=[tensors.empty(shape, start.type)])
    reduction.operands[len(reduction.operands) - 1] = keys
    reduction.result.set_type(keys.type)
    running.set_type(start.type)
    with ops.before(combiner):
        key = _either_nan(term, term).select(nan_key, ordered_bits(term.to("f32").bitcast("i32")))
        ops.replace(combiner, [apply(on_keys, key, Val(running)).raw])

    def finish(elements: list[Val]) -> list[Val]:
        key, first, _ = elements
        return [apply(name, ordered_bits(key).bitcast("f32").to(element), first)]

    whole = ir.AffineMap.get_identity(len(shape))
    with ir.InsertionPoint.after(reduction), reduction.location:
        empty = tensors.empty(shape, ops.type_named(element))
        inputs = [(reduction.result, whole), (initial, whole)]
        (result,) = tensors.generic(inputs, [(empty, whole)], finish)
    ops.redirect(uses, result)
