"""The routing ops as plain linalg, for a CPU. Sorting compares every two choices."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.dialects.routing import NOWHERE, Combine, Route, Routing
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, minimum
from compiler_plugin.spec.tensors import Dim


def expand(work: Routing) -> list[ir.Value]:
    if isinstance(work, Route):
        results = _route(work)
    else:
        results = [_combine(work) if isinstance(work, Combine) else _gather(work)]
    return list(map(tensors.barrier, results))


def _map(axes: str, loops: str) -> ir.AffineMap:
    return affine_map(tuple(map(Dim, axes)), loops)


def _counter(loop: int) -> Val:
    return Val(linalg.IndexOp(loop).result)


def _sums(count: Int, inputs: Sequence[tuple[ir.Value, str]], term: Callable[..., Val]) -> ir.Value:
    """Build, for each `i` below `count`, the sum over `j` of `term(i, j, *elements)` in i32."""

    def add(elements: list[Val]) -> list[Val]:
        return [elements[-1] + term(_counter(0).to("i32"), _counter(1).to("i32"), *elements[:-1])]

    zeros = tensors.zeros([count], ops.type_named("i32")), _map("i", "ij")
    reads = [(value, _map(axis, "ij")) for value, axis in inputs]
    return tensors.barrier(tensors.generic(reads, [zeros], add, reductions=1)[0])


def _route(work: Route) -> list[ir.Value]:
    rows, per_token, experts = work.size("s"), work.size("k"), work.experts
    choices = tensors.reshape(work.reads[0].source, [rows])

    def is_before(own: Val, other: Val, own_expert: Val, other_expert: Val) -> Val:
        first, second = (minimum(expert, experts) for expert in (other_expert, own_expert))
        return ((first < second) | first.equals(second) & (other < own)).to("i32")

    def has_ended(group: Val, _: Val, expert: Val) -> Val:
        return (minimum(expert, experts).to("i32") <= group).to("i32")

    def token_at(row: Val, choice: Val, place: Val) -> Val:
        return place.equals(row).select(choice // per_token, 0)

    def if_chosen(elements: list[Val]) -> list[Val]:
        return [(elements[0] < experts).select(elements[1], NOWHERE)]

    places, whole = _sums(rows, [(choices, "i"), (choices, "j")], is_before), _map("i", "i")
    empty = tensors.empty([rows], ops.type_named("i32"))
    (chosen,) = tensors.generic([(choices, whole), (places, whole)], [(empty, whole)], if_chosen)
    return [
        _sums(experts, [(choices, "j")], has_ended),
        _sums(rows, [(places, "j")], token_at),
        tensors.reshape(chosen, work.shape(work.results[2].indexing)),
    ]


def _gather(work: Routing) -> ir.Value:
    (source, tokens), (result,) = (read.source for read in work.reads), work.results
    loops = "sn"[: len(result.indexing)]

    def look_up(elements: list[Val]) -> list[Val]:
        position = [elements[0].to("index"), *map(_counter, range(1, len(loops)))]
        return [Val(tensor.extract(source, [index.raw for index in position]))]

    empty = tensors.empty(work.shape(result.indexing), result.value.type), _map(loops, loops)
    return tensors.generic([(tokens, _map("s", loops))], [empty], look_up)[0]


def _combine(work: Combine) -> ir.Value:
    (rows, *by_choice), (result,) = (read.source for read in work.reads), work.results
    shape, whole = work.shape(result.indexing), _map("mn", "mn")

    def add(elements: list[Val]) -> list[Val]:
        place, weight, total = elements
        row = place.equals(NOWHERE).select(0, place).to("index")
        term = Val(tensor.extract(rows, [row.raw, _counter(1).raw])).to("f32") * weight.to("f32")
        return [total + place.equals(NOWHERE).select(0.0, term)]

    zeros = tensors.zeros(shape, ops.type_named("f32")), _map("mn", "mnk")
    (sums,) = tensors.generic([(x, _map("mk", "mnk")) for x in by_choice], [zeros], add, 1)
    empty, element = tensors.empty(shape, result.value.type), str(result.value.type)
    return tensors.generic([(sums, whole)], [(empty, whole)], lambda x: [x[0].to(element)])[0]
