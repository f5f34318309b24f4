"""Evaluates a loop body for a whole nest of loops at a time.

Inside a nest every value has an axis for each loop, of size 1 where it does not vary, so that
numpy's broadcasting does the looping.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fp8_iree.check.reference import estimates, scalars
from fp8_iree.check.reference.estimates import Array, Estimate, at_corners
from fp8_iree.check.reference.syntax import Block, Op

#: A function that runs an op on its operands, and gives its results.
Execute = Callable[[Op, list[Estimate]], list[Estimate]]
AffineMap = list[list[Any]]

_PRODUCTS = ("arith.mulf", "arith.muli")


def affine(expr: list[Any], inputs: Sequence[Array]) -> Array:
    kind, *operands = expr
    if kind in ("input", "constant"):
        return inputs[operands[0]] if kind == "input" else np.asarray(operands[0])
    left, right = (affine(operand, inputs) for operand in operands)
    return np.asarray(
        -(-left // right) if kind == "ceildiv" else getattr(operator, kind)(left, right)
    )


def _permutation(map: AffineMap) -> list[int] | None:
    """The loop that indexes each dimension, if a map only permutes loops and so needs no copy."""
    loops = [expr[1] for expr in map if expr[0] == "input"]
    return loops if len(set(loops)) == len(map) else None


@dataclass
class Nest:
    """One evaluation of a loop body at all of `counters` at once. Values are computed on demand."""

    body: Block
    counters: list[Array]
    outside: dict[int, Estimate]
    execute: Execute
    values: dict[int, Estimate] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.producers = {result: op for op in self.body.ops for result in op.results}
        self.sizes = [counter.size for counter in self.counters]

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
            index = tuple(affine(expr, self.counters) for expr in map)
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
        """Give `value` an axis for each loop, even if it is a scalar."""
        return value if value.shape else value.map(lambda a: a.reshape([1] * len(self.sizes)))

    def _spans_all_loops(self, number: int) -> bool:
        def loops(number: int) -> set[int]:
            op = self.producers.get(number)
            if op is None or not op.operands or op.name == "tensor.extract":
                return {axis for axis, size in enumerate(self.value(number).shape) if size != 1}
            return set().union(*map(loops, op.operands))

        return len(loops(number)) == sum(size != 1 for size in self.sizes)

    def factors(self, number: int) -> list[Estimate]:
        """Split a value into factors, wherever their product would fill the whole nest."""
        op = self.producers.get(number)
        if op is not None and self._spans_all_loops(number):
            if op.name in _PRODUCTS:
                return [factor for operand in op.operands for factor in self.factors(operand)]
            if op.name == "arith.divf":
                inverse = at_corners(np.reciprocal, [self.value(op.operands[1])])
                return [*self.factors(op.operands[0]), self.spread(inverse)]
            if op.name == "arith.negf":
                return [*self.factors(op.operands[0]), self.spread(Estimate.exactly(-1.0))]
            if _is_wide_cast(op):
                return self.factors(op.operands[0])
            if op.name == "arith.select" and (masked := self._masked_factors(*op.operands)):
                return masked
        return [self.spread(self.value(number))]

    def _masked_factors(self, condition: int, kept: int, other: int) -> list[Estimate]:
        """The factors of a choice between a product and zero, if a mask of 0s and 1s equals it."""
        if self._spans_all_loops(condition) or self._spans_all_loops(other):
            return []
        mask, zero, factors = self.value(condition), self.value(other), self.factors(kept)
        is_finite = all(np.isfinite([factor.low, factor.high]).all() for factor in factors)
        if not (is_finite and mask.is_exact and zero.is_exact) or zero.value.any():
            return []
        return [*factors, self.spread(Estimate.exactly((mask.value != 0).astype(zero.value.dtype)))]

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


def counters_of(op: Op, maps: Sequence[AffineMap], operands: Sequence[Estimate]) -> list[Array]:
    """Each loop's induction variable, as an index array with an axis for every loop."""
    sizes: dict[int, int] = {}
    for map, operand in zip(maps, operands, strict=True):
        for (kind, position, *_), size in zip(map, operand.shape, strict=True):
            if kind == "input" and sizes.setdefault(position, size) != size:
                raise op.unsupported(f"{op.name} on sizes {sizes[position]} and {size}")
    return list(np.ix_(*(np.arange(sizes[loop]) for loop in range(len(sizes)))))
