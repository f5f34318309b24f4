"""Evaluates `fp8.scaled_matmul`, where the input program has one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fp8_iree.check.reference import codes, estimates
from fp8_iree.check.reference.estimates import Array, Estimate, at_corners
from fp8_iree.check.reference.nests import AffineMap, Execute, Nest, counters_of
from fp8_iree.check.reference.sums import Accumulation, merged, sum_of_products
from fp8_iree.check.reference.syntax import Op


def scaled_matmul(
    op: Op,
    operands: list[Estimate],
    outside: dict[int, Estimate],
    execute: Execute,
    mode: Accumulation,
) -> list[Estimate]:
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
    counters = counters_of(op, maps[:2] + [[["input", 0]]] * len(bounds), held[:2] + bounds)
    nest = Nest(op.blocks[0], counters, outside, execute)
    read = list(map(nest.gather, held, maps))

    sum_type = nest.body.elements[0]
    number_type = np.float64 if estimates.is_float(sum_type) else np.int64
    terms = {
        part: nest.spread(operand.map(lambda array: array.astype(number_type)))
        for part, operand in zip(parts, read, strict=False)
    }
    for n in (0, 1):
        if zero := terms.pop(("zero", n), None):
            terms["map", n] = at_corners(np.subtract, [terms["map", n], zero])
    factors = merged(list(terms.values()))
    total = estimates.rounded(
        sum_of_products(factors, nest.sizes, [len(counters) - 1], mode), sum_type
    )
    if not estimates.is_float(sum_type):
        total = total.map(partial(estimates.wrap, element=sum_type))
    nest.values.update(zip(nest.body.arguments, [total, *read[len(parts) :]], strict=True))
    results = nest.yielded()
    for bound in bounds:
        own = partial(_keep_group_rows, op.attributes["groups"], bound.value, counters[1])
        results = list(map(own, results))
    return [
        nest.scatter(result, map, [nest.sizes[axis] for _, axis in map])
        for result, map in zip(results, op.attributes["result_maps"], strict=True)
    ]


def _without_spare_nibbles(
    sides: Sequence[Any], maps: Sequence[AffineMap], data: Sequence[Estimate]
) -> list[Estimate]:
    """Trim the operands to K. Where K is odd, a row of four-bit codes has one code too many."""
    last = max(loop for map in maps for _, loop in map)
    along_k = [map.index(["input", last]) - len(map) for map in maps]
    k = min(operand.shape[axis] for operand, axis in zip(data, along_k, strict=True))
    return [
        operand.map(lambda array: array[..., :k])
        if estimates.width(side["format"]) == 4 and axis == -1 and operand.shape[-1] == k + k % 2
        else operand
        for side, operand, axis in zip(sides, data, along_k, strict=True)
    ]


def _keep_group_rows(kind: str, bounds: Array, rows: Array, every: Estimate) -> Estimate:
    """Keep each group's own rows, given its results for every row.

    A row that is in no group may hold anything.
    """
    within = rows < bounds.reshape(-1, 1, 1, 1)
    if kind == "offsets":
        first = within & (within.cumsum(axis=0) == 1)
        every = every.map(lambda array: np.where(first, array, 0).sum(axis=0, keepdims=True))
        within = first.sum(axis=0, keepdims=True) > 0
    is_float = every.value.dtype.kind == "f"
    anything = (np.nan, np.nan, np.inf) if is_float else (0, -(2**63), 2**63 - 1)
    ends = zip((every.value, every.low, every.high), anything, strict=True)
    return Estimate(*(np.where(within, own, other) for own, other in ends))
