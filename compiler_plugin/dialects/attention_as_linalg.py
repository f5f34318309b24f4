"""An attention as plain linalg, in f32 and with all of its scores in memory."""

import math

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.dialects import attention, evaluation, indexed
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, binary, literal, select
from compiler_plugin.spec.formats import SMALLEST_NORMAL_F32
from compiler_plugin.spec.tensors import Dim, Indexing


def expand(work: Attention, is_final: bool = True) -> ir.Value:
    """Build the result. Unless this `is_final`, it is a spelling that `raise-attention` knows."""
    f32 = ops.type_named("f32")

    def kept(tensor: ir.Value) -> ir.Value:
        return tensors.barrier(tensor) if is_final else tensor

    def over(axes: str) -> Indexing:
        return tuple(map(Dim, axes))

    def stored(expr: Expr, axes: str) -> Load:
        (tensor,) = evaluation.evaluate([(expr, over(axes))], over(axes), work.shape(over(axes)))
        return indexed.load(kept(tensor), over(axes))

    def reduced(term: Expr, axes: str, combiner: str = "arith.addf", start: float = 0) -> Load:
        domain = over(axes)
        result = evaluation.reduced(term, domain, work.shape(domain), combiner, start)
        return indexed.load(kept(result.source), result.index)

    queries, keys, values = (expressions.resize(data, "f32") for data in work.data)
    terms = binary("arith.mulf", stored(queries, "bhqmd"), stored(keys, "bhnd"))
    (score,) = expressions.substitute([work.score], {attention.product(): reduced(terms, "bhqmnd")})
    scores = stored(select(_is_seen(work), score, literal(-math.inf, f32)), "bhqmn")
    # With a finite maximum, a query that sees no key has no weight at all.
    largest = reduced(scores, "bhqmn", "arith.maximumf", -3.0e38)
    powers = stored(Apply(f32, "math.exp", (binary("arith.subf", scores, largest),)), "bhqmn")
    total = binary("arith.maximumf", reduced(powers, "bhqmn"), literal(SMALLEST_NORMAL_F32, f32))
    scaled = stored(binary("arith.mulf", values, work.value_scale), "bhen")
    terms = binary("arith.mulf", stored(binary("arith.divf", powers, total), "bhqmn"), scaled)
    # A cache may hold anything past its length, even NaNs.
    average = reduced(
        select(_is_seen(work), terms, literal(0, f32)) if is_final else terms, "bhqmen"
    )
    (result,) = work.results
    (value,) = expressions.substitute([result.value], {attention.average(): average})
    own = "".join(dim.axis for dim in result.indexing)
    whole = stored(value, "".join(axis for axis in "bhqme" if axis not in own) + own)
    return tensors.reshape(whole.source, work.shape(result.indexing))


def _is_seen(work: Attention) -> Expr:
    first, end = work.bounds
    key = Apply(first.type, "arith.index_cast", (Position(ops.type_named("index"), "n"),))
    after_first = expressions.compare(arith.CmpIPredicate.sge, key, first)
    return binary("arith.andi", after_first, expressions.compare(arith.CmpIPredicate.slt, key, end))
