"""Evaluates `linalg.generic`, and the reductions that it may hold."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fp8_iree.check.reference import estimates, scalars
from fp8_iree.check.reference.estimates import Array, Estimate
from fp8_iree.check.reference.nests import AffineMap, Execute, Nest, counters_of
from fp8_iree.check.reference.sums import Accumulation, merged, sum_of_products
from fp8_iree.check.reference.syntax import Op

_SUMS = ("arith.addf", "arith.addi", "arith.subf", "math.fma")
_EXTREMES = {
    "arith.maximumf": partial(np.maximum.reduce, initial=-np.inf),
    "arith.minimumf": partial(np.minimum.reduce, initial=np.inf),
    "arith.maxnumf": partial(np.fmax.reduce, initial=np.nan),
    "arith.minnumf": partial(np.fmin.reduce, initial=np.nan),
}


@dataclass(frozen=True)
class Loops:
    outside: dict[int, Estimate]
    execute: Execute
    accumulation: Accumulation

    def generic(self, op: Op, operands: list[Estimate]) -> list[Estimate]:
        maps, count = op.attributes["indexing_maps"], len(op.results)
        kinds = op.attributes["iterator_types"]
        summed = tuple(loop for loop, kind in enumerate(kinds) if "reduction" in kind)
        nest = self._nest(op, counters_of(op, maps, operands), maps, operands)
        if not summed:
            results = nest.yielded()
        elif (reduced := self._reduce(nest, count, summed)) is not None:
            results = reduced
        else:
            results = self._step_through(op, nest, operands, summed)
        outputs = zip(results, maps[-count:], operands[-count:], strict=True)
        return [nest.scatter(result, map, init.shape) for result, map, init in outputs]

    def _nest(
        self, op: Op, counters: list[Array], maps: list[AffineMap], operands: list[Estimate]
    ) -> Nest:
        nest = Nest(op.blocks[0], counters, self.outside, self.execute)
        used = {number for inner in nest.body.ops for number in inner.operands}
        for argument, operand, map in zip(nest.body.arguments, operands, maps, strict=True):
            if argument in used:
                nest.values[argument] = nest.gather(operand, map)
        return nest

    def _reduce(self, nest: Nest, count: int, summed: tuple[int, ...]) -> list[Estimate] | None:
        """Evaluate all the reductions at once, if each is a sum, a maximum or a minimum."""
        running, results = nest.body.arguments[-count:], []
        yielded = zip(running, nest.body.ops[-1].operands, nest.body.elements[-count:], strict=True)
        for own, number, element in yielded:
            update = nest.producers.get(nest.uncast(number))
            if update is None or update.name not in (*_SUMS, *_EXTREMES):
                return None
            terms = [operand for operand in update.operands if nest.uncast(operand) != own]
            is_scaled = update.name == "math.fma" and terms != update.operands[:2]
            alternates = update.name == "arith.subf" and terms != update.operands[1:]
            if is_scaled or alternates or len(terms) != len(update.operands) - 1:
                return None
            if estimates.is_narrow(element) or any(nest.depends_on(t, running) for t in terms):
                return None
            if update.name in _SUMS:
                factors = merged([factor for term in terms for factor in nest.factors(term)])
                part = sum_of_products(factors, nest.sizes, summed, self.accumulation)
                update = replace(update, name=update.name.replace("math.fma", "arith.addf"))
            else:
                extreme = partial(_EXTREMES[update.name], axis=summed, keepdims=True)
                part = nest.spread(nest.value(terms[0])).map(extreme)
            total = scalars.apply(update, [nest.value(own), part])
            results.append(estimates.rounded(total, element))
        return results

    def _step_through(
        self, op: Op, whole: Nest, operands: list[Estimate], summed: tuple[int, ...]
    ) -> list[Estimate]:
        """Evaluate any other reduction, such as an argmax, one step at a time and in order."""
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
