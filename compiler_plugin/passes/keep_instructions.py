"""`keep-instructions`: an FP8 op that is left to IREE keeps IREE's FP8 matrix instructions.

`lower-casts` and `store-as-bytes` would leave nothing of FP8 for IREE to recognise.
"""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.analysis import stock
from compiler_plugin.dialects import marks, verbatim
from compiler_plugin.flags import Flags
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.lower_casts import ATTENTION
from compiler_plugin.passes.restore import name_products
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.devices import Devices


@dataclass(frozen=True)
class KeepInstructions(Pass):
    """Set aside each convolution, attention or contraction that IREE multiplies in FP8."""

    name = "keep-instructions"
    target: Gpu
    iree_flags: Flags

    def run(self, module: ir.Operation) -> None:
        products = list(filter(_is_product, ops.walk_host(module, "linalg.generic", *ATTENTION)))
        if not products:
            return
        devices = Devices.of(module, self.iree_flags, self.target)
        if sum(self._set_aside(op, devices) for op in products):
            ops.run_upstream(module, "canonicalize")

    def _set_aside(self, op: ir.Operation, devices: Devices) -> bool:
        alone, inputs = verbatim.extract(op)
        if not stock.has_fp8_instructions(devices.executables[0], alone.operation):
            return False
        name_products(alone.operation)
        program = alone.operation.clone(ip=False).operation
        devices.assign_to(program)
        if not stock.uses_fp8_instructions(program, self.iree_flags):
            return False
        reason, hidden = marks.why_left_to_iree(op), verbatim.replace(op, alone, inputs)
        if reason:
            marks.leave_to_iree(hidden, f"{reason}; it gets IREE's FP8 instructions", slow=False)
        return True


def _is_product(op: ir.Operation) -> bool:
    is_attention = op.name in ATTENTION
    return bool(is_attention or linalg.isa_contraction_op(op) or linalg.isa_convolution_op(op))
