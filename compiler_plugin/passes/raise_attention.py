"""`raise-attention`: each spelling of attention on FP8 operands becomes `fp8.attention`."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from iree.compiler import ir

from compiler_plugin.dialects import attention, marks
from compiler_plugin.dialects.attention import Attention, steps_along
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.scaling import Factor
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, is_op
from compiler_plugin.ir.values import Val
from compiler_plugin.matching import binding, digits, masks, neighbours, tracing
from compiler_plugin.matching.attention import (
    ATTENTION,
    SOFTMAX,
    Counters,
    Pieces,
    fp8_loads,
    pieces,
)
from compiler_plugin.matching.contraction import loops_read
from compiler_plugin.matching.digits import Axes, Digit, Index, Loop
from compiler_plugin.matching.operands import HALVES, unrounded
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.attention import why_no_kernel
from compiler_plugin.spec.attention import HEAD_SIZES
from compiler_plugin.spec.formats import ELEMENT_BYTES
from compiler_plugin.targets import Gpu, Target


@dataclass(frozen=True)
class RaiseAttention(Pass):
    """Raise each attention whose queries, keys and values are all FP8, or say why not."""

    name = "raise-attention"
    target: Target

    def run(self, module: ir.Operation) -> None:
        if not ops.walk_host(module, ATTENTION, SOFTMAX, "math.exp"):
            return
        changed = False
        for op in ops.walk_host(module, ATTENTION, "linalg.generic"):
            if op.name == ATTENTION or ((nest := Generic.of(op)) and not nest.is_elementwise):
                with suppress(Opaque):  # it is no attention on FP8 operands
                    changed |= self._raise(op, *_traced(op))
        if changed:
            ops.run_upstream(module, "resolve-shaped-type-result-dims", "canonicalize", "cse")

    def _raise(self, op: ir.Operation, found: Pieces, index: Index) -> bool:
        data = _data(found)
        try:
            axes = _axes(found, data, index)
            self._check_target(data, axes)
            last, index, result = _with_views(op.results[0], index, axes)
            with ops.before(ops.producer(last)), op.location:
                built = _bound(found, data, axes, result, index).build().result
                last.replace_all_uses_with(tensors.reshape(built, tensors.shape_of(last)))
        except Opaque as reason:
            marks.leave_attention_to_iree(op, str(reason))
            return False
        return True

    def _check_target(self, data: tuple[Load, Load, Load], axes: Axes) -> None:
        queries, keys, values = (str(read.type) for read in data)
        heads = [loop.extent or 0 for axis in "de" for loop in axes.loops[axis]]
        if isinstance(self.target, Gpu) and (
            reason := why_no_kernel((queries, keys, values), heads, self.target)
        ):
            raise Opaque(reason)


def _traced(op: ir.Operation) -> tuple[Pieces, Index]:
    """The pieces, and the index of the result, with a loop for each dimension of any operand."""
    nest = Generic(op)
    kept = [expr.position for expr in nest.maps[-1].results if isinstance(expr, ir.AffineDimExpr)]
    loops = {position: nest.loop(position) for position in kept}
    first = pieces(op, {position: loop.digits for position, loop in loops.items()})
    read = [digit for data in _data(first) for entry in data.index for digit in entry]
    counters: Counters = {position: _cut(loop, read) for position, loop in loops.items()}
    return pieces(op, counters), nest.index(-1, counters)


def _cut(loop: Loop, read: list[Digit]) -> digits.Digits:
    """New loops that count as `loop` does, cut wherever a digit that is read starts or ends."""
    own = [digit for digit in read if digit.loop is loop]
    ends = {digit.step * (digit.extent or 1) for digit in own if not digit.is_leading}
    steps = sorted({1, *ends, *(digit.step for digit in own)}, reverse=True)
    sizes = [loop.extent or 0, *steps]
    if any(larger % smaller for larger, smaller in pairwise(sizes)):
        raise Opaque("its operands cut a loop in different places")
    extents = (larger // smaller or None for larger, smaller in pairwise(sizes))
    return digits.flatten(Loop(extent).digits for extent in extents)


def _data(found: Pieces) -> tuple[Load, Load, Load]:
    """The codes of the queries, the keys and the values."""
    pair = sorted(fp8_loads(found.term), key=lambda read: found.keys in loops_read(read))
    has_keys = [found.keys in loops_read(read) for read in pair]
    if has_keys != [False, True] or len(values := fp8_loads(found.value)) != 1:
        raise Opaque("its operands are not all FP8")
    return pair[0], pair[1], values[0]


def _axes(found: Pieces, data: tuple[Load, Load, Load], index: Index) -> Axes:
    of_queries, of_keys, of_values = map(loops_read, data)
    parallel = [digit.loop for digit in digits.flatten(index)]
    shared = [loop for loop in parallel if loop in of_keys]
    own = [loop for loop in parallel if loop in of_queries and loop not in shared]
    features = [loop for loop in parallel if loop not in shared + own]
    if len(features) != 1 or features[0] not in of_values or found.features not in of_keys:
        raise Opaque("its values do not have one dimension of features")
    if not all(1 < (loop.extent or 0) <= max(HEAD_SIZES) for loop in (found.features, *features)):
        raise Opaque(f"the size of its heads is dynamic, or over {max(HEAD_SIZES)}")
    # M is the loop that a mask counts, or else the longest.
    places = (node.where for node in expressions.nodes([found.score]) if isinstance(node, Position))
    counted = {digit.loop for place in places for digit in place}
    queries = sorted(own, key=lambda loop: (loop in counted, loop.extent or math.inf))[-1:]
    sharers = [loop for loop in own if loop not in queries]
    loops = shared[:-1], shared[-1:], sharers, queries, [found.keys], [found.features], features
    return Axes(dict(zip(Attention.axes, map(tuple, loops), strict=True)))


def _with_views(value: ir.Value, index: Index, axes: Axes) -> tuple[ir.Value, Index, Expr]:
    """Follow a result through the casts, transposes and reshapes that the kernel can do itself.

    This gives the last tensor, the index of its element, and that in terms of the average.
    """
    expr = expressions.resize(attention.average(), ops.element_name(value))
    best = value, index, expr
    while len(users := [op for op in ops.users(value) if op.name != "tensor.dim"]) == 1:
        (op,), generic = users, Generic.of(users[0])
        if op.name in tracing.RESHAPES and (moved := tracing.reshape_index(op, index, op.result)):
            index = moved
        elif generic and generic.is_elementwise and len(op.operands) == 2 and not generic.reads(1):
            try:
                counters = generic.counters(0, index)
                index, (expr,) = (
                    generic.index(1, counters),
                    Tracer().body(generic, counters, {0: expr}.get),
                )
            except (Opaque, KeyError):  # it broadcasts, or is not a plain function of the element
                break
        else:
            break
        value, indexing = op.result, axes.indexing(index)
        is_plain = all(
            isinstance(n, Apply) or n == attention.average() for n in expressions.nodes([expr])
        )
        if is_plain and indexing and indexing[-1].axis == "e" and str(expr.type) in ELEMENT_BYTES:
            best = value, index, expr
    return best


def _factors(product: Expr, divides: bool = False) -> list[Factor]:
    """A product's factors, without its FP8 codes. Roundings to 16 bits between them are dropped."""
    expr = unrounded(product)
    if not fp8_loads(expr):
        return [Factor(expressions.resize(product, "f32"), divides)]
    if is_op(expr, "arith.mulf", "arith.divf") and not divides:
        return _factors(expr.operands[0]) + _factors(expr.operands[1], is_op(expr, "arith.divf"))
    codes = expr.operands[0] if is_op(expr, "arith.extf") else expr
    if divides or not isinstance(codes, Load):
        raise Opaque("an operand is not its codes times scales")
    return []


def _times(value: Expr, factors: list[Factor]) -> Expr:
    def apply(product: Expr, factor: Factor) -> Expr:
        return expressions.binary(
            "arith.divf" if factor.divides else "arith.mulf", product, factor.expr
        )

    return reduce(apply, factors, value)


def _in_f32(score: Expr) -> Expr:
    """The score with its 16-bit arithmetic done in f32, so that its factors and masks show."""
    f32 = ops.type_named("f32")

    def widened(node: Expr, operands: list[Expr]) -> Expr:
        if not isinstance(node, Apply) or node.name == "arith.bitcast":
            return expressions.resize(node, "f32") if str(node.type) in HALVES else node
        if node.name in ("arith.extf", "arith.truncf") and operands[0].type == f32:
            return operands[0] if str(node.type) in (*HALVES, "f32") else node
        if str(node.type) not in HALVES:
            return expressions.with_operands(node, operands)
        if node.name == "arith.constant":
            return expressions.literal(expressions.literal_value(node) or 0, f32)
        return Apply(f32, node.name, tuple(operands), node.attributes)

    return expressions.fold([score], widened)[0]


def _with_sizes_in_i64(expr: Expr) -> Expr:
    """A kernel takes no scalar of the type `index`."""
    if not (isinstance(expr, Load) and str(expr.source.type) == "index"):
        return expr
    size = Val(expr.source).cast("arith.index_cast", "i64")
    return Apply(expr.type, "arith.index_cast", (Load(size.type, size.raw, ()),))


def _bound(
    found: Pieces, data: tuple[Load, ...], axes: Axes, result: Expr, index: Index
) -> Attention:
    """Build the views of the tensors that the op reads, and give the op."""
    of_scores, of_values = _factors(found.term), _factors(found.value)
    if any(found.features in loops_read(factor.expr) for factor in of_scores):
        raise Opaque("a scale of its queries or keys varies along their features")
    by_key = [factor for factor in of_values if found.keys in loops_read(factor.expr)]
    others = [factor for factor in of_values if factor not in by_key]
    scaled = {
        attention.product(): _times(attention.product(), of_scores),
        attention.average(): _times(attention.average(), others),
    }
    score, result = expressions.substitute([_in_f32(found.score), result], scaled)
    roots = [*data, score, _times(expressions.literal(1, score.type), by_key), result]
    roots = binding.bind(expressions.rewrite(roots, _with_sizes_in_i64), axes)
    queries, keys, values, score, value_scale, result = roots
    assert isinstance(queries, Load) and isinstance(keys, Load) and isinstance(values, Load)
    indexing = axes.indexing(index)
    if steps_along(score, "e") or any(steps_along(value_scale, axis) for axis in "qme"):
        raise Opaque("its scores vary along the values' features, or its values along the queries")
    if not (indexing and neighbours.fits_one_kernel([score, value_scale, result], 5)):
        raise Opaque("its result has an odd layout, or its expressions are too long for a kernel")
    bounds, score = masks.split(score)
    return Attention(queries, keys, values, bounds, score, value_scale, (Result(result, indexing),))
