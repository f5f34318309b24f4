"""`vectorize`: the kernels' tile matmuls become `vector.contract`."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import transform
from iree.compiler.dialects.transform import interpreter, structured

from compiler_plugin.ir import ops
from compiler_plugin.passes.base import Pass


@dataclass(frozen=True)
class Vectorize(Pass):
    """Run MLIR's own vectoriser on each kernel."""

    name = "vectorize"

    def run(self, module: ir.Operation) -> None:
        with module.location:
            script = ir.Module.create()
            script.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
            with ir.InsertionPoint(script.body):
                consumed = [{"transform.consumed": ir.UnitAttr.get()}]
                sequence = transform.NamedSequenceOp(
                    "vectorize", [transform.AnyOpType.get()], [], arg_attrs=consumed
                )
            with ir.InsertionPoint(sequence.body):
                structured.VectorizeChildrenAndApplyPatternsOp(sequence.bodyTarget)
                transform.YieldOp()
        for executable in ops.walk_symbols(module, "hal.executable"):
            for kernel in ops.walk_symbols(executable, "func.func"):
                if ops.walk(kernel, "linalg.matmul"):
                    interpreter.apply_named_sequence(kernel, sequence, script)
