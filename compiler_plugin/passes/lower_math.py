"""`lower-math`: functions that may be approximate become NVIDIA's single instructions."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, vector_of
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class LowerMath(Pass):
    """Lower a kernel's `exp2` and division to the special function unit, if `fastmath<afn>`."""

    name = "lower-math"
    target: Gpu

    def run(self, module: ir.Operation) -> None:
        if self.target.driver != "cuda":
            return
        for executable in ops.walk_symbols(module, "hal.executable"):
            for op in filter(_is_approximate, ops.walk(executable, "math.exp2", "arith.divf")):
                with ops.before(op):
                    *dividend, argument = map(Val, op.operands)
                    if dividend:
                        value = dividend[0] * _elementwise(nvvm.rcp_approx_ftz_f, argument)
                    else:
                        value = _elementwise(lambda x: nvvm.ex2(x, ftz=True), argument)
                ops.replace(op, [value.raw])


def _is_approximate(op: ir.Operation) -> bool:
    is_f32_vector = (
        isinstance(op.result.type, ir.VectorType) and ops.element_name(op.result) == "f32"
    )
    return is_f32_vector and "afn" in str(ops.attributes_of(op).get("fastmath"))


def _elementwise(instruction: Callable[[ir.Value], ir.Value], vector: Val) -> Val:
    return vector_of([Val(instruction(element.raw)) for element in vector.elements()])
