"""`import`: the torch dialect, ONNX and StableHLO become linalg on tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.importing import indices, signs, stablehlo_dots, torch_models
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Target

_STABLEHLO: dict[str, Callable[[ir.Operation], None]] = {
    "stablehlo.dot": stablehlo_dots.accumulate_in_f32,
    "stablehlo.dot_general": stablehlo_dots.accumulate_in_f32,
    "stablehlo.composite": stablehlo_dots.decompose,
    "stablehlo.custom_call": stablehlo_dots.block_scaled_dot,
    "stablehlo.gather": indices.widen_unsigned_indices,
    "stablehlo.scatter": indices.widen_unsigned_indices,
}


@dataclass(frozen=True)
class Import(Pass):
    """Convert a model that PyTorch, ONNX or JAX exported to linalg, keeping its meaning."""

    name = "import"
    #: The target matters because PyTorch reads an MX scale in the layout of the GPU's vendor.
    target: Target

    def run(self, module: ir.Operation) -> None:
        dialects = {op.name.partition(".")[0] for op in ops.walk(module)}
        signatures = (
            str(op.attributes["function_type"]) for op in ops.walk(module, *ops.FUNCTIONS)
        )
        if "torch" in dialects or any("!torch." in signature for signature in signatures):
            torch_models.to_linalg(module, self.target)
        elif dialects & {"stablehlo", "chlo"}:
            _import_stablehlo(module)
        elif "vhlo" in dialects:
            raise ops.error_at(module, "this is a portable artifact; deserialise it to StableHLO")


def _import_stablehlo(module: ir.Operation) -> None:
    for op in ops.walk(module, *_STABLEHLO):
        with ops.before(op):
            _STABLEHLO[op.name](op)
    declared = signs.read(module)
    ops.run_upstream(module, "iree-stablehlo-input-transformation-pipeline")
    signs.record(module, declared)
    indices.follow_stablehlo(module)
