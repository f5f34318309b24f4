"""`lower-dispatches`: the dispatches that IREE has formed get kernels, or else exact casts."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from compiler_plugin import report
from compiler_plugin.dialects import kernel_ops, scaled_matmul
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.errors import CompileError
from compiler_plugin.extensions import Extension
from compiler_plugin.flags import Flags
from compiler_plugin.hook import bindings, exports, fallback, launches
from compiler_plugin.hook.scalars import Unfit
from compiler_plugin.ir import ops
from compiler_plugin.options import Accumulate, Options
from compiler_plugin.passes import keep_subnormals
from compiler_plugin.passes.base import Pass
from compiler_plugin.pipeline import HOOK, extended, run_passes
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu, Target
from compiler_plugin.targets.devices import target_of

_WITHOUT_INSTRUCTIONS = ", without FP8 matrix instructions"


@dataclass(frozen=True)
class LowerDispatches(Pass):
    """Put a kernel in the place of each dispatch's function, for whichever chip it is meant."""

    name = "lower-dispatches"
    target: Target
    accumulate: Accumulate = "precise"
    batch_invariant: bool = False
    config: KernelConfig | None = None
    tuned: Mapping[str, KernelConfig] = field(default_factory=dict)
    passes: tuple[Extension, ...] = ()
    iree_flags: Flags = field(default_factory=Flags)

    def run(self, module: ir.Operation) -> None:
        for variant in ops.walk(module, "hal.executable.variant"):
            target = target_of(str(variant.attributes["target"]))
            functions = ops.walk(variant, "func.func")
            if target and functions and not fallback.is_tuned(functions[0].parent, self.iree_flags):
                where, options = ops.describe_location(functions[0].location), self._for(target)
                for warning in _lower(functions[0].parent, options, self.iree_flags):
                    warnings.warn(f"{where}: {warning}", stacklevel=1)

    def _for(self, target: Target) -> Options:
        """The options for a variant's chip. Pinned and tuned kernels are only for our own."""
        # IREE merges equal dispatches, and may then run two launches of one kernel at once.
        options = replace(self.options, single_dispatch=True, repack=False, iree_flags=Flags())
        is_named = target.name == self.target.name
        return options if is_named else replace(options, target=target, config=None, tuned={})


def _lower(module: ir.Operation, options: Options, flags: Flags) -> list[str]:
    """Lower a variant's module. Gives what is slower than it could be, and why."""
    if fallback.is_data_tiled(module):
        is_matmul = fallback.reads_codes(module) and fallback.has_product(module)
        return ["left to IREE, as its data tiling has changed the operands' layout"] * is_matmul
    fallback.drop_encodings(module)
    try:
        slow = _use_kernels(module, options)
    except (Unfit, CompileError) as reason:
        left = "left to IREE" + _WITHOUT_INSTRUCTIONS * fallback.has_product(module)
        slow = [f"{left}: {reason}"] * fallback.is_quantised(module)
    if slow is None:
        return []
    if fallback.is_native(module, flags):
        return [warning.replace(_WITHOUT_INSTRUCTIONS, "") for warning in slow]
    if fallback.has_narrow_floats(module):
        fallback.lower_casts(module, options.target)
        keep_subnormals.keep_in(module.parent, "func.func")
    return slow


def _use_kernels(module: ir.Operation, options: Options) -> list[str] | None:
    """Replace the module's function by kernels. If it gets none, give its slow-path warnings."""
    functions, target = ops.walk(module, "func.func"), options.target
    if len(functions) > 1:
        raise Unfit("its executable has several functions")
    program = module.clone(ip=False).operation
    bindings.load_nibbles_as_bytes(program)
    matching, planning, building = (extended(part, options.passes) for part in HOOK)
    run_passes(program, matching, options)
    if not isinstance(target, Gpu):
        is_raised = bool(ops.walk(program, scaled_matmul.NAME))
        return ["its operands are widened inside the matmul's loop"] * is_raised
    run_passes(program, planning, options)
    slow = [warning for matmul in report.matmuls(program, target) for warning in matmul["warnings"]]
    raised = ops.walk(program, scaled_matmul.NAME)
    if raised and slow:
        raise Unfit(f"it needs a second dispatch, as {slow[0]}")
    if slow or not ops.walk(program, *kernel_ops.NAMES):
        return slow or fallback.widened_matrices(module)
    for op in raised:
        launches.check_ties(read_matmul(op), op)
    if not raised:
        launches.refuse_ties(functions[0])

    run_passes(program, building, options)
    ops.run_upstream(program, "func.func(resolve-shaped-type-result-dims,canonicalize,cse)")
    (function,) = ops.walk_host(program, "func.func")
    (export,) = ops.walk(module.parent, exports.EXPORT)
    assertions = ops.walk(function, "cf.assert")
    exports.replace(export, functions[0], launches.read(function), assertions, target)
    return None
