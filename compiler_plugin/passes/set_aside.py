"""`set-aside`: what the user has tuned, or made a dispatch of, is compiled as they asked."""

import re
import warnings
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.analysis import stock
from compiler_plugin.backend import IreeError
from compiler_plugin.dialects import marks, verbatim
from compiler_plugin.flags import PREPROCESSING_SCRIPT, TUNING_SPECS, Flags
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.lower_to_linalg import LowerToLinalg
from compiler_plugin.passes.restore import WAS_NAMED
from compiler_plugin.targets import Target
from compiler_plugin.targets.devices import Devices

_DISPATCHES = ("flow.dispatch", "flow.dispatch.region", "flow.dispatch.workgroups")
_EXECUTABLES = ("flow.executable", "stream.executable", "hal.executable", "hal.executable.source")


@dataclass(frozen=True)
class SetAside(Pass):
    """Hide tuned ops and the user's own dispatches from the stages that follow."""

    name = "set-aside"
    target: Target
    iree_flags: Flags

    def run(self, module: ir.Operation) -> None:
        executables = [op for op in ops.children(ops.body(module)) if op.name in _EXECUTABLES]
        for op in filter(_is_outermost, ops.walk(module, *_DISPATCHES)):
            verbatim.replace(op, *verbatim.extract(op))
        for op in executables:
            op.erase()
        by_flags = self._tuned_by_flags(module)
        for number, op in enumerate(_structured(module)):
            is_product = op.name != "linalg.generic" and _is_product(op)
            if number in by_flags or stock.is_tuned(op):
                is_matmul = linalg.isa_contraction_op(op)
                hidden = verbatim.replace(op, *verbatim.extract(op))
                if is_matmul:
                    marks.leave_to_iree(hidden, "you have tuned it", slow=False)
            elif is_product:
                op.attributes[WAS_NAMED] = ir.UnitAttr.get()

    def _tuned_by_flags(self, module: ir.Operation) -> set[int]:
        """The positions among `_structured` of the ops that a tuning spec applies to."""
        if not self.iree_flags.only(*TUNING_SPECS, PREPROCESSING_SCRIPT):
            return set()
        program = module.clone(ip=False).operation
        for number, op in enumerate(_structured(program)):
            op.location = ir.Location.name(f"fp8.candidate.{number}")
        LowerToLinalg().run(program)
        for op in ops.walk(program, verbatim.NAME):
            verbatim.restore(op, program)
        Devices.of(program, self.iree_flags, self.target).assign_to(program)
        try:
            tuned = " ".join(stock.tuned_locations(program, self.iree_flags))
        except IreeError as error:
            warnings.warn(f"the tuning spec is ignored for our matmuls: {error}", stacklevel=1)
            return set()
        return set(map(int, re.findall(r"fp8\.candidate\.(\d+)", tuned)))


def _structured(module: ir.Operation) -> list[ir.Operation]:
    """The ops that IREE can be told how to tile."""
    prefixes = "linalg.", "iree_linalg_ext."
    return [op for op in ops.walk(module) if op.name.startswith(prefixes) and len(op.regions)]


def _is_product(op: ir.Operation) -> bool:
    return bool(linalg.isa_contraction_op(op) or linalg.isa_convolution_op(op))


def _is_outermost(op: ir.Operation) -> bool:
    while (op := op.parent) is not None and op.name not in _DISPATCHES:
        pass
    return op is None
