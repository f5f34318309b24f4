"""`linalg.generic` and `fp8.scaled_matmul`, a whole loop nest at a time.

Inside a nest every value has an axis for each loop, of size 1 where it does not vary, so that
numpy's broadcasting does the looping.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fp8_iree.reference import codes, estimates, scalars
from fp8_iree.reference.estimates import Array, Estimate, at_corners
from fp8_iree.reference.sums import Accumulation, sum_of_products
from fp8_iree.reference.syntax import Block, Op

#: Runs an op on its operands, and gives its results.
Execute = Callable[[Op, list[Estimate]], list[Estimate]]
AffineMap = list[list[Any]]

_PRODUCTS = ("arith.mulf", "arith.muli")
_SUMS = ("arith.addf", "arith.addi", "math.fma")
_EXTREMES = {
    "arith.maximumf": partial(np.maximum.reduce, initial=-np.inf),
    "arith.minimumf": partial(np.minimum.reduce, initial=np.inf),
    "arith.maxnumf": partial(np.fmax.reduce, initial=np.nan),
    "arith.minnumf": partial(np.fmin.reduce, initial=np.nan),
}


def affine(expr: list[Any], inputs: Sequence[Array]) -> Array:
    kind, *operands = expr
    if kind in ("input", "constant"):
        return inputs[operands[0]] if kind == "input" else np.asarray(operands[0])
    left, right = (affine(each, inputs) for each in operands)
    return np.asarray(
        -(-left // right) if kind == "ceildiv" else getattr(operator, kind)(left, right)
    )


def _permutation(map: AffineMap) -> list[int] | None:
    """The loop of each dimension, if that is all there is to a map. Then a view serves for it."""
    loops = [expr[1] for expr in map if expr[0] == "input"]
    return loops if len(set(loops)) == len(map) else None


@dataclass
class _Nest:
    """One evaluation of a body, at all of `counters` at once. Values are computed on demand."""

    body: Block
    counters: list[Array]
    outside: dict[int, Estimate]
    execute: Execute
    values: dict[int, Estimate] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.producers = {result: op for op in self.body.ops for result in op.results}
        self.sizes = [each.size for each in self.counters]

    def gather(self, tensor: Estimate, map: AffineMap) -> Estimate:
        loops = _permutation(map)
        if loops is None or tensor.shape != tuple(self.sizes[loop] for loop in loops):
            return tensor.map(lambda array: array[tuple(affine(e, self.counters) for e in map)])
        unread = [loop for loop in range(len(self.sizes)) if loop not in loops]
        return tensor.map(lambda a: np.expand_dims(a.transpose(np.argsort(loops)), unread))

    def scatter(self, elements: Estimate, map: AffineMap, shape: Sequence[int]) -> Estimate:
        loops = _permutation(map)

        def store(array: Array) -> Array:
            if loops is not None:
                order = [*(loop for loop in range(len(self.sizes)) if loop not in loops), *loops]
                moved = array.transpose(order) if array.ndim else array
                return np.broadcast_to(moved.reshape(moved.shape[len(order) - len(loops) :]), shape)
            tensor = np.zeros(shape, array.dtype)
            index = tuple(affine(each, self.counters) for each in map)
            tensor[index] = array if index else array.reshape(())
            return tensor

        return elements.map(store)

    def value(self, number: int) -> Estimate:
        if number not in self.values:
            op = self.producers.get(number)
            if op is None:
                return self.outside[number]
            self.values.update(zip(op.results, self._compute(op), strict=True))
        return self.values[number]

    def yielded(self) -> list[Estimate]:
        return list(map(self.value, self.body.ops[-1].operands))

    def _compute(self, op: Op) -> list[Estimate]:
        if op.name == "linalg.index":
            return [Estimate.exactly(self.counters[op.attributes["dim"]])]
        if op.name == "fp8.index":
            return [Estimate.exactly(self.counters["gmnk".index(op.attributes["axis"]) - 4])]
        if op.blocks:
            raise op.unsupported(f"{op.name} inside a loop body")
        return self.execute(op, list(map(self.value, op.operands)))

    def spread(self, value: Estimate) -> Estimate:
        """`value` with an axis for each loop, even if it is a scalar."""
        return value if value.shape else value.map(lambda a: a.reshape([1] * len(self.sizes)))

    def _spans_all_loops(self, number: int) -> bool:
        def loops(number: int) -> set[int]:
            op = self.producers.get(number)
            if op is None or not op.operands or op.name == "tensor.extract":
                return {axis for axis, size in enumerate(self.value(number).shape) if size != 1}
            return set().union(*map(loops, op.operands))

        return len(loops(number)) == sum(size != 1 for size in self.sizes)

    def factors(self, number: int) -> list[Estimate]:
        """A value as a product, split where computing it would fill the whole nest."""
        op = self.producers.get(number)
        if op is not None and self._spans_all_loops(number):
            if op.name in _PRODUCTS:
                return [each for operand in op.operands for each in self.factors(operand)]
            if op.name == "arith.divf":
                inverse = at_corners(np.reciprocal, [self.value(op.operands[1])])
                return [*self.factors(op.operands[0]), self.spread(inverse)]
            if op.name == "arith.negf":
                return [*self.factors(op.operands[0]), self.spread(Estimate.exactly(-1.0))]
            if _is_wide_cast(op):
                return self.factors(op.operands[0])
        return [self.spread(self.value(number))]

    def uncast(self, number: int) -> int:
        while (op := self.producers.get(number)) and _is_wide_cast(op):
            (number,) = op.operands
        return number

    def depends_on(self, number: int, sources: Sequence[int]) -> bool:
        op = self.producers.get(number)
        return any(self.depends_on(n, sources) for n in op.operands) if op else number in sources


def _is_wide_cast(op: Op) -> bool:
    narrow = any(map(estimates.is_narrow, (*op.given, *op.elements)))
    return op.name in scalars.FLOAT_CASTS and not narrow


def _merged(factors: Sequence[Estimate]) -> list[Estimate]:
    """Multiply each scale into an operand that covers it, which leaves BLAS a plain matmul."""
    largest_first = sorted(factors, key=lambda each: -each.value.size)
    merged = largest_first[:1]
    for factor in largest_first[1:]:
        covers = [np.broadcast_shapes(each.shape, factor.shape) == each.shape for each in merged]
        if any(covers) and len(merged) > 1:
            at = covers.index(True)
            merged[at] = at_corners(np.multiply, [merged[at], factor])
        else:
            merged.append(factor)
    return merged


def _counters(op: Op, maps: Sequence[AffineMap], operands: Sequence[Estimate]) -> list[Array]:
    sizes: dict[int, int] = {}
    for map, operand in zip(maps, operands, strict=True):
        for (kind, position, *_), size in zip(map, operand.shape, strict=True):
            if kind == "input" and sizes.setdefault(position, size) != size:
                raise op.unsupported(f"{op.name} on sizes {sizes[position]} and {size}")
    return list(np.ix_(*(np.arange(sizes[each]) for each in range(len(sizes)))))


def _without_spare_nibbles(
    sides: Sequence[Any], maps: Sequence[AffineMap], data: Sequence[Estimate]
) -> list[Estimate]:
    """Where K is odd, a row of four-bit codes along it has one too many."""
    last = max(loop for map in maps for _, loop in map)
    along_k = [map.index(["input", last]) - len(map) for map in maps]
    k = min(each.shape[axis] for each, axis in zip(data, along_k, strict=True))
    return [
        each.map(lambda array: array[..., :k])
        if estimates.width(side["format"]) == 4 and axis == -1 and each.shape[-1] == k + k % 2
        else each
        for side, each, axis in zip(sides, data, along_k, strict=True)
    ]


def _groups_rows(kind: str, bounds: Array, rows: Array, every: Estimate) -> Estimate:
    """From each group's result for every row. A row that is in no group may hold anything."""
    within = rows < bounds.reshape(-1, 1, 1, 1)
    if kind == "offsets":
        first = within & (within.cumsum(axis=0) == 1)
        every = every.map(lambda array: np.where(first, array, 0).sum(axis=0, keepdims=True))
        within = first.sum(axis=0, keepdims=True) > 0
    is_float = every.value.dtype.kind == "f"
    anything = (np.nan, np.nan, np.inf) if is_float else (0, -(2**63), 2**63 - 1)
    ends = zip((every.value, every.low, every.high), anything, strict=True)
    return Estimate(*(np.where(within, own, other) for own, other in ends))


@dataclass(frozen=True)
class Loops:
    outside: dict[int, Estimate]
    execute: Execute
    accumulation: Accumulation

    def generic(self, op: Op, operands: list[Estimate]) -> list[Estimate]:
        maps, count = op.attributes["indexing_maps"], len(op.results)
        kinds = op.attributes["iterator_types"]
        summed = tuple(loop for loop, kind in enumerate(kinds) if "reduction" in kind)
        nest = self._nest(op, _counters(op, maps, operands), maps, operands)
        if not summed:
            results = nest.yielded()
        elif (reduced := self._reduce(nest, count, summed)) is not None:
            results = reduced
        else:
            results = self._step_through(op, nest, operands, summed)
        outputs = zip(results, maps[-count:], operands[-count:], strict=True)
        return [nest.scatter(each, map, init.shape) for each, map, init in outputs]

    def scaled_matmul(self, op: Op, operands: list[Estimate]) -> list[Estimate]:
        sides = [op.attributes["lhs"], op.attributes["rhs"]]
        parts = [(key, n) for key in ("map", "scale", "zero") for n in (0, 1) if key in sides[n]]
        maps = [*(sides[n][key] for key, n in parts), *op.attributes.get("input_maps", [])]
        held = list(operands)
        metadata = {n: held.pop(len(parts)).value for n in (0, 1) if "metadata" in sides[n]}
        bounds = [held.pop(len(parts))] if "groups" in op.attributes else []
        for number, (key, n) in enumerate(parts):
            format = sides[n].get("format" if key == "map" else f"{key}_format", op.given[number])
            if format != op.given[number]:
                decode = partial(codes.held_in, stored=op.given[number], format=format)
                held[number] = held[number].map(decode)
        for n, positions in metadata.items():
            held[n] = held[n].map(partial(codes.with_zeros, metadata=positions))
            maps[n] = [*maps[n][:-1], maps[n][-1][1]]  # K itself, for K floordiv 2
        held[:2] = _without_spare_nibbles(sides, maps[:2], held[:2])
        counters = _counters(op, maps[:2] + [[["input", 0]]] * len(bounds), held[:2] + bounds)
        nest = _Nest(op.blocks[0], counters, self.outside, self.execute)
        read = list(map(nest.gather, held, maps))

        sum_type = nest.body.elements[0]
        number_type = np.float64 if estimates.is_float(sum_type) else np.int64
        terms = {
            part: nest.spread(each.map(lambda array: array.astype(number_type)))
            for part, each in zip(parts, read, strict=False)
        }
        for n in (0, 1):
            if zero := terms.pop(("zero", n), None):
                terms["map", n] = at_corners(np.subtract, [terms["map", n], zero])
        factors = _merged(list(terms.values()))
        mode = self.accumulation
        if mode is Accumulation.PRECISE and op.attributes.get("accumulate") == "fast":
            mode = Accumulation.FAST
        total = estimates.rounded(
            sum_of_products(factors, nest.sizes, [len(counters) - 1], mode), sum_type
        )
        if not estimates.is_float(sum_type):
            total = total.map(partial(estimates.wrap, element=sum_type))
        nest.values.update(zip(nest.body.arguments, [total, *read[len(parts) :]], strict=True))
        results = nest.yielded()
        for each in bounds:
            own = partial(_groups_rows, op.attributes["groups"], each.value, counters[1])
            results = list(map(own, results))
        return [
            nest.scatter(each, map, [nest.sizes[axis] for _, axis in map])
            for each, map in zip(results, op.attributes["result_maps"], strict=True)
        ]

    def _nest(
        self, op: Op, counters: list[Array], maps: list[AffineMap], operands: list[Estimate]
    ) -> _Nest:
        nest = _Nest(op.blocks[0], counters, self.outside, self.execute)
        used = {number for inner in nest.body.ops for number in inner.operands}
        for argument, operand, map in zip(nest.body.arguments, operands, maps, strict=True):
            if argument in used:
                nest.values[argument] = nest.gather(operand, map)
        return nest

    def _reduce(self, nest: _Nest, count: int, summed: tuple[int, ...]) -> list[Estimate] | None:
        """The results, if each is a sum, a maximum or a minimum."""
        running, results = nest.body.arguments[-count:], []
        yielded = zip(running, nest.body.ops[-1].operands, nest.body.elements[-count:], strict=True)
        for own, number, element in yielded:
            update = nest.producers.get(nest.uncast(number))
            if update is None or update.name not in (*_SUMS, *_EXTREMES):
                return None
            terms = [each for each in update.operands if nest.uncast(each) != own]
            is_scaled = update.name == "math.fma" and terms != update.operands[:2]
            if is_scaled or len(terms) != len(update.operands) - 1 or estimates.is_narrow(element):
                return None
            if any(nest.depends_on(each, running) for each in terms):
                return None
            if update.name in _SUMS:
                factors = _merged([factor for each in terms for factor in nest.factors(each)])
                part = sum_of_products(factors, nest.sizes, summed, self.accumulation)
                update = replace(update, name=update.name.replace("math.fma", "arith.addf"))
            else:
                extreme = partial(_EXTREMES[update.name], axis=summed, keepdims=True)
                part = nest.spread(nest.value(terms[0])).map(extreme)
            total = scalars.apply(update, [nest.value(own), part])
            results.append(estimates.rounded(total, element))
        return results

    def _step_through(
        self, op: Op, whole: _Nest, operands: list[Estimate], summed: tuple[int, ...]
    ) -> list[Estimate]:
        """Any other reduction, such as an argmax: one step at a time, in order."""
        maps, count = op.attributes["indexing_maps"], len(op.results)
        running = list(map(whole.gather, operands[-count:], maps[-count:]))
        extents = [whole.sizes[loop] for loop in summed]
        for steps in np.ndindex(*extents) if math.prod(extents) else ():
            counters = list(whole.counters)
            for loop, step in zip(summed, steps, strict=True):
                counters[loop] = np.full([1] * len(counters), step)
            nest = self._nest(op, counters, maps, operands)
            nest.values.update(zip(nest.body.arguments[-count:], running, strict=True))
            running = nest.yielded()
        return running
