"""A dispatch's sizes, offsets and scalars, which it computes from its 32-bit constants."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from iree.compiler import ir

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Int, Val

#: The op that says that a value is also in the export's workload, and so is known to the host.
_ORDINAL = "iree_tensor_ext.dispatch.workload.ordinal"
_ASSUME = "util.assume.int"
_ARITHMETIC = ("arith.", "math.", "affine.")


class Unfit(Exception):
    """Raised when no kernel can stand in for a dispatch. The message says why."""


@dataclass
class Recomputer:
    """Recomputes a dispatch's scalars at the insertion point, in a kernel or on the host."""

    #: The export's workload, if the insertion point is on the host.
    workload: Sequence[ir.Value] | None = None
    _known: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def __call__(self, value: ir.Value) -> ir.Value:
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: ir.Value) -> ir.Value:
        op = value.owner.operation
        if op.name == _ORDINAL and self.workload is not None:
            return self.workload[op.attributes["ordinal"].value]
        if op.name in (_ORDINAL, _ASSUME):
            return self(op.operands[value.result_number])
        is_word = op.name == "hal.interface.constant.load" and self.workload is None
        if not (is_word or op.name.startswith(_ARITHMETIC)):
            raise Unfit(f"a size or a scalar comes from {op.name}")
        return ops.copy(op, list(map(self, op.operands))).results[value.result_number]


def is_same(a: Int, b: Int) -> bool:
    """Whether two sizes are sure to be equal."""

    def origin(value: ir.Value) -> ir.Value:
        op = ops.producer(value, _ORDINAL, _ASSUME)
        return origin(op.operands[value.result_number]) if op else value

    if isinstance(a, Val) and isinstance(b, Val):
        return bool(origin(a.raw) == origin(b.raw))
    return isinstance(a, int) and isinstance(b, int) and a == b


def known_factor(value: Int) -> int:
    """A number that `value` is sure to be a multiple of."""
    if isinstance(value, int):
        return value
    op = value.raw.owner.operation
    if op.name == "arith.constant":
        return int(op.attributes["value"].value)
    if op.name == _ORDINAL:
        return known_factor(Val(op.operands[0]))
    if op.name != _ASSUME:
        return 1
    # There is an assumption for each place that launches the dispatch. The Python bindings only
    # print it.
    factors = []
    for assumption in op.attributes["assumptions"][value.raw.result_number]:
        facts = {name: int(n) for name, n in re.findall(r"(\w+) = (\d+)", str(assumption))}
        is_constant = "umax" in facts and facts.get("umin") == facts["umax"]
        factors.append(facts["umax"] if is_constant else facts.get("udiv", 1))
    return math.gcd(*factors)
