"""`normalise`: one spelling for each kind of op, so that the matchers have few to know."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import scaled_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass

_USER_OPS = (scaled_matmul.NAME, "fp8.index", "fp8.yield")


@dataclass(frozen=True)
class Normalise(Pass):
    """Inline calls, and write elementwise and named ops as `linalg.generic`."""

    name = "normalise"

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module):
            if op.name == scaled_matmul.NAME:
                ScaledMatmul.read(op)
            elif op.name in _USER_OPS and op.parent.name != scaled_matmul.NAME:
                raise ops.error_at(op, f"{op.name} belongs in the epilogue of {scaled_matmul.NAME}")
            elif op.name not in _USER_OPS and not op.context.is_registered_operation(op.name):
                raise ops.error_at(op, f"unknown operation '{op.name}'")
        ops.run_upstream(
            module,
            "inline",
            "convert-elementwise-to-linalg",
            "linalg-generalize-named-ops",
            "resolve-shaped-type-result-dims",
            "canonicalize",
            "cse",
        )
