"""Builds an `Attend` step: a quantiser for each operand that holds floats, and the attention."""

from dataclasses import replace

from iree.compiler.dialects.arith import CmpIPredicate

from compiler_plugin.dialects import attention, indexed, reductions
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, Position, binary, literal, resize
from compiler_plugin.ir.values import ceil_div
from compiler_plugin.layers import Attend
from compiler_plugin.spec.formats import FLOAT8, SMALLEST_NORMAL_F32
from compiler_plugin.spec.tensors import MN, Dim, G

_FORMAT = "f8E4M3FN"
#: The keys, and the values, that share a scale. A kernel's longest step then has only one.
_KEY_BLOCK = 256


def attend(step: Attend, reads: dict[str, Load]) -> Load:
    (queries, q_scale), (keys, k_scale), (values, v_scale) = (
        _operand(name, reads) for name in ("queries", "keys", "values")
    )
    score = _times(attention.product(), q_scale, k_scale, _number(step.scale))
    varies = v_scale and attention.steps_along(v_scale, "n")
    average = attention.average() if varies else _times(attention.average(), v_scale)
    work = Attention(
        queries,
        keys,
        values,
        attention.all_keys(),
        attention.changed_score(score, step.softcap, reads.get("mask")),
        v_scale if v_scale and varies else _number(1),
        (Result(resize(average, step.result.element), step.result.indexing),),
    )
    lengths = reads.get("lengths")
    work = work.with_window(*step.window, lengths)
    return indexed.load(work.build().result, step.result.indexing)


def _number(value: float) -> Expr:
    return literal(value, ops.type_named("f32"))


def _times(value: Expr, *factors: Expr | None) -> Expr:
    for factor in filter(None, factors):
        value = binary("arith.mulf", value, resize(factor, "f32"))
    return value


def _operand(name: str, reads: dict[str, Load]) -> tuple[Load, Load | None]:
    """An operand's codes and any scale. A query has its own, and a head's keys one for a block."""
    data = reads[name]
    if str(data.type) in FLOAT8:
        return data, reads.get(f"{name}_scale")
    tokens, block = (Dim("m"), 1) if name == "queries" else (Dim("n"), _KEY_BLOCK)
    place, shape = data.index.index(tokens), tensors.shape_of(data.source)
    count, rows, columns = (
        tensors.product(shape[:place]),
        shape[place],
        tensors.product(shape[place + 1 :]),
    )
    assert isinstance(shape[-1], int)
    x = resize(indexed.load(tensors.reshape(data.source, [count, rows, columns]), G + MN), "f32")
    if name == "keys" and "centre" in reads:
        centre = indexed.load(
            tensors.reshape(reads["centre"].source, [count, columns]), (*G, MN[1])
        )
        x = binary("arith.subf", x, resize(centre, "f32"))
    if name != "queries" and "lengths" in reads:
        # Whatever lies past a sequence's end must not set a scale.
        heads = tensors.product(shape[1:place])
        assert isinstance(heads, int)
        length = replace(reads["lengths"], index=(Dim("g", heads),))
        row = Apply(length.type, "arith.index_cast", (Position(ops.type_named("index"), "m"),))
        x = expressions.select(expressions.compare(CmpIPredicate.slt, row, length), x, _number(0))
    codes, scales = _quantiser(x, (Dim("m", block), Dim("n", shape[-1]))).build().results
    blocks = [*shape[:place], ceil_div(rows, block), *shape[place + 1 : -1]]
    indexing = tuple(Dim(dim.axis, block) if dim == tokens else dim for dim in data.index[:-1])
    return (
        indexed.load(tensors.reshape(codes, shape), data.index),
        indexed.load(tensors.reshape(scales, blocks), indexing),
    )


def _quantiser(x: Expr, blocks: tuple[Dim, Dim]) -> Quantiser:
    largest = FLOAT8[_FORMAT].largest
    amax = reductions.block_max(Apply(x.type, "math.absf", (x,)), "arith.maximumf", blocks)
    scale = binary(
        "arith.maximumf", binary("arith.divf", amax, _number(largest)), _number(SMALLEST_NORMAL_F32)
    )
    above = binary("arith.maximumf", binary("arith.divf", x, scale), _number(-largest))
    code = resize(binary("arith.minimumf", above, _number(largest)), _FORMAT)
    return Quantiser((Result(code, G + MN), Result(scale, G + blocks)))
