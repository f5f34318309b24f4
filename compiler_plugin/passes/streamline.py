"""`streamline`: cheaper arithmetic for a GPU's epilogue, within a few f32 roundings."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.dialects import kernel_ops
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Scaled
from compiler_plugin.ir import expressions, ops, polynomials
from compiler_plugin.ir.expressions import Apply, Expr, binary, is_op, literal, literal_value
from compiler_plugin.passes.base import Pass

#: The coefficients of log2(erfc(t)) / t for t up to `_ERFC_RANGE`, highest power first. They are a
#: minimax fit, weighted so that erfc is within 1e-7. Beyond the range erfc is under 2e-8, and the
#: last slope takes it to zero.
_ERFC_EXPONENT = (
    -2.08336096e-05,
    0.000245659612,
    -0.000859923777,
    -0.00175538799,
    0.0290542915,
    -0.148814306,
    -0.918354154,
    -1.62791228,
)
_ERFC_RANGE = 4.0


@dataclass(frozen=True)
class Streamline(Pass):
    """Fuse multiplies into adds, and shorten `1 + tanh(x)`, `1 + erf(x)` and `y / (1 + exp(x))`."""

    name = "streamline"

    def run(self, module: ir.Operation) -> None:
        for op, work in kernel_ops.walk(module):
            with ops.before(op):
                epilogue = expressions.rewrite(work.epilogue, _streamlined)
                if isinstance(work, ScaledMatmul):
                    epilogue = _contracted(epilogue)
                kernel_ops.rebuild(op, work.with_epilogue(epilogue))


def _is_f32(expr: Expr, name: str) -> bool:
    return is_op(expr, name) and str(expr.type) == "f32"


def _approximate(name: str, *operands: Expr) -> Expr:
    """An op that may be off by an ulp or two, which lets it be a single instruction."""
    return Apply(
        operands[0].type, name, operands, {"fastmath": ir.Attribute.parse("#arith.fastmath<afn>")}
    )


def _without_factor(expr: Expr, factor: float) -> Expr | None:
    """`x`, if `expr` is `x * factor`."""
    for x, other in permutations(expr.operands) if _is_f32(expr, "arith.mulf") else ():
        if literal_value(other) == factor:
            return x
    return None


def _times(expr: Expr, factor: float) -> Expr:
    """`expr * factor`, with the factor folded into the coefficients of `expr` where possible."""
    x, terms = polynomials.read(expr)
    if terms.keys() == {1, 3} and terms[1] * terms[3] > 0:
        # The cubic inside GELU. Its terms have one sign, so regrouping them cancels nothing.
        linear, cubic = (literal(terms[power] * factor, x.type) for power in (1, 3))
        return binary("arith.mulf", x, _fma(binary("arith.mulf", x, x), cubic, linear))
    if terms.keys() == {1}:
        expr, factor = x, factor * terms[1]
    return binary("arith.mulf", expr, literal(factor, expr.type))


def _exp(x: Expr, factor: float) -> Expr:
    """exp(factor * x)."""
    return _approximate("math.exp2", _times(x, factor * math.log2(math.e)))


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return Apply(a.type, "math.fma", (a, b, c))


def _added_to_one(expr: Expr, function: str) -> Expr | None:
    """`x`, if `expr` is `1 + function(x)`."""
    for one, other in permutations(expr.operands) if _is_f32(expr, "arith.addf") else ():
        if literal_value(one) == 1 and is_op(other, function):
            return other.operands[0]
    return None


def _streamlined(expr: Expr) -> Expr:
    if x := _added_to_one(expr, "math.tanh"):
        # This keeps its digits where tanh(x) nears -1.
        one = literal(1.0, expr.type)
        return _doubled(_approximate("arith.divf", one, binary("arith.addf", _exp(x, -2.0), one)))
    if x := _added_to_one(expr, "math.erf"):
        return _doubled(_half_of_one_plus_erf(x))
    if _is_f32(expr, "arith.divf") and (x := _added_to_one(expr.operands[1], "math.exp")):
        return binary("arith.mulf", expr.operands[0], _over_one_plus_exp(x))
    for doubled, other in permutations(expr.operands) if _is_f32(expr, "arith.mulf") else ():
        if x := _without_factor(doubled, 2.0):
            if literal_value(other) == 0.5:
                return x
            if y := _without_factor(other, 0.5):
                return binary("arith.mulf", x, y)
    return expr


def _doubled(x: Expr) -> Expr:
    """`2 * x`. GELU halves this again, and `_streamlined` then cancels both factors."""
    return binary("arith.mulf", x, literal(2.0, x.type))


def _over_one_plus_exp(x: Expr) -> Expr:
    """`1 / (1 + exp(x))`, with both sides quartered, as the fast reciprocal of over 2^126 is 0."""
    quarter = literal(0.25, x.type)
    exponent = binary("arith.addf", _times(x, math.log2(math.e)), literal(-2.0, x.type))
    divisor = binary("arith.addf", _approximate("math.exp2", exponent), quarter)
    return _approximate("arith.divf", quarter, divisor)


def _half_of_one_plus_erf(x: Expr) -> Expr:
    """`(1 + erf(x)) / 2`, as `erfc(|x|) / 2` for a negative x, and 1 minus that otherwise."""
    size = Apply(x.type, "math.absf", (x,))
    bounded = binary("arith.minnumf", size, literal(_ERFC_RANGE, x.type))
    coefficients: list[Expr] = [literal(value, x.type) for value in _ERFC_EXPONENT]
    slope = reduce(lambda total, term: _fma(total, bounded, term), coefficients)
    tail = _approximate("math.exp2", _fma(slope, size, literal(-1.0, x.type)))
    is_negative = expressions.compare(arith.CmpFPredicate.OLT, x, literal(0.0, x.type))
    return expressions.select(is_negative, tail, binary("arith.subf", literal(1.0, x.type), tail))


def _contracted(roots: list[Expr]) -> list[Expr]:
    """Contract multiplies and adds into FMAs here, not in LLVM, so that all kernels round alike."""
    uses = Counter([*roots, *(used for node in expressions.nodes(roots) for used in node.operands)])

    def visit(node: Expr, operands: list[Expr]) -> Expr:
        for side in (0, 1) if _is_f32(node, "arith.addf") else ():
            product, addend = operands[side], operands[1 - side]
            if uses[node.operands[side]] > 1:
                continue
            if is_op(product, "arith.mulf"):
                return _fma(product.operands[0], product.operands[1], addend)
            if (scaled := Scaled.read(product)) and not scaled.addend:
                return replace(scaled, addend=addend).build()
        return expressions.with_operands(node, operands)

    return expressions.fold(roots, visit)
