"""`fp8.attention`: softmax of the scores of queries and keys, times values.

    %y = "fp8.attention"(%q, %k, %v, %inputs...) ({
    ^bb0(%product: f32, %average: f32, ...):
      "fp8.yield"(%first, %end, %score, %value_scale, %result)
    }, {}) {maps = [...], result_map = ...}

A query sees the keys from `first` up to `end`. Its `average` is over those keys, of each value
times its `value_scale`, weighted by the softmax of the scores. With no key, that is zero.
Only the score may use `product`, and only the result `average`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import computation, indexed
from compiler_plugin.dialects.computation import Result, SizedByTensors
from compiler_plugin.ir import expressions, ops
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position, binary, literal
from compiler_plugin.ir.values import as_val
from compiler_plugin.spec.attention import AXES
from compiler_plugin.spec.tensors import Dim, Indexing

NAME = "fp8.attention"


def product() -> Expr:
    """The sum over D of a query's codes times a key's."""
    return Accumulator(ops.type_named("f32"), 0)


def average() -> Expr:
    return Accumulator(ops.type_named("f32"), 1)


def all_keys() -> tuple[Expr, Expr]:
    """The bounds of an attention that has no mask."""
    first, end = (expressions.literal(key, ops.type_named("i64")) for key in (0, 2**31))
    return first, end


def changed_score(score: Expr, softcap: float | None, mask: Load | None) -> Expr:
    """A score after any soft cap, and then with any bias, or with a mask in i1."""
    if softcap:
        cap = literal(softcap, score.type)
        inner = binary("arith.mulf", score, literal(1 / softcap, score.type))
        score = binary("arith.mulf", Apply(score.type, "math.tanh", (inner,)), cap)
    if mask and str(mask.type) == "i1":
        return expressions.select(mask, score, literal(-math.inf, score.type))
    return binary("arith.addf", score, expressions.resize(mask, "f32")) if mask else score


def steps_along(expr: Expr, axis: str) -> list[int]:
    """For each leaf that varies along an axis, how many positions share one of its values."""
    nodes = expressions.nodes([expr])
    dims = [dim for node in nodes if isinstance(node, Load) for dim in node.index]
    dims += [Dim(node.where) for node in nodes if isinstance(node, Position)]
    return [dim.block for dim in dims if dim.axis == axis]


@dataclass(frozen=True)
class Attention(SizedByTensors):
    noun = "attention"
    axes = AXES

    queries: Load
    keys: Load
    values: Load
    #: `first` and `end`, in i64. They may vary with B, H and M, and never fall as M grows.
    bounds: tuple[Expr, Expr]
    score: Expr
    value_scale: Expr
    results: tuple[Result, ...]

    @property
    def data(self) -> tuple[Load, Load, Load]:
        return self.queries, self.keys, self.values

    @property
    def operands(self) -> list[Load]:
        return [*self.data, *self.inputs]

    @property
    def epilogue(self) -> list[Expr]:
        return [*self.bounds, self.score, self.value_scale, self.results[0].value]

    def with_epilogue(self, values: Sequence[Expr]) -> Attention:
        first, end, score, scale, result = values
        results = (replace(self.results[0], value=result),)
        return replace(self, bounds=(first, end), score=score, value_scale=scale, results=results)

    def with_window(self, before: int | None, after: int | None, lengths: Load | None) -> Attention:
        """The attention in which a query sees at most so many keys before its own, and after it.

        With `lengths`, each sequence has only so many keys, and the queries' own are its last.
        """
        (first, end), i64 = all_keys(), ops.type_named("i64")
        own: Expr = Apply(i64, "arith.index_cast", (Position(ops.type_named("index"), "m"),))
        if lengths:
            end = lengths if lengths.type == i64 else Apply(i64, "arith.extsi", (lengths,))
            count = Load(i64, as_val(self.size("m"), "i64").raw, ())
            own = binary("arith.addi", own, binary("arith.subi", end, count))
        if before is not None:
            first = binary("arith.subi", own, literal(before, i64))
        if after is not None:
            end = binary("arith.minsi", end, binary("arith.addi", own, literal(after + 1, i64)))
        return replace(self, bounds=(first, end))

    def map_loads(self, change: Callable[[Load], Load]) -> Attention:
        queries, keys, values = map(change, self.data)
        epilogue = expressions.substitute(self.epilogue, {x: change(x) for x in self.inputs})
        return replace(self, queries=queries, keys=keys, values=values).with_epilogue(epilogue)

    def build(self) -> ir.Operation:
        op = ops.create(
            NAME,
            [read.source for read in self.operands],
            self.result_types(),
            regions=2,
            maps=[indexed.affine_map(read.index, AXES) for read in self.operands],
            result_map=indexed.affine_map(self.results[0].indexing, AXES),
        )
        computation.build_epilogue(op, [product(), average(), *self.inputs], self.epilogue)
        return op

    @staticmethod
    def read(op: ir.Operation) -> Attention:
        def indexing(attribute: ir.Attribute) -> Indexing:
            return indexed.read_indexing(attribute, "a map", "".join(AXES), loops=AXES)

        indexings = map(indexing, op.attributes["maps"])
        queries, keys, values, *inputs = map(indexed.load, op.operands, indexings)
        leaves = [product(), average(), *inputs]
        first, end, score, scale, result = computation.read_epilogue(op, leaves, "".join(AXES))
        results = (Result(result, indexing(op.attributes["result_map"])),)
        return Attention(queries, keys, values, (first, end), score, scale, results)
