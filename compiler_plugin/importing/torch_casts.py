"""PyTorch's casts to FP8, where IREE's importer gives them another meaning or none."""

from iree.compiler import ir
from iree.compiler.dialects.arith import CmpFPredicate

from compiler_plugin.formats import E8M0, FLOAT8
from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val

_SATURATING = "f8E4M3FN"
_ORDERED = {CmpFPredicate.ULT: CmpFPredicate.OLT, CmpFPredicate.UGT: CmpFPredicate.OGT}


def between_formats(op: ir.Operation) -> None:
    """A cast from one FP8 format to another, which is neither an extension nor a truncation."""
    if all(
        torch_values.element_name(each) in (*FLOAT8, E8M0) for each in (op.operands[0], op.result)
    ):
        data = torch_values.tensor(op.operands[0], op)
        element = torch_values.builtin_type(op.result.type, op).element_type
        cast = blocks.elementwise(data, [], element, lambda each: each[0].to(str(element)), op)
        torch_values.replace(op, cast)


def view_bytes(op: ir.Operation) -> None:
    """`Tensor.view` from one type of a byte to another, which is how MX data is often kept."""
    names = [torch_values.element_name(each) for each in (op.operands[0], op.result)]
    if set(names) <= {*FLOAT8, E8M0, "si8", "ui8"}:
        element = torch_values.builtin_type(op.result.type, op).element_type
        data = torch_values.tensor(op.operands[0], op)
        cast = blocks.elementwise(data, [], element, lambda each: each[0].bitcast(str(element)), op)
        torch_values.replace(op, cast)


def saturate(module: ir.Operation) -> None:
    """PyTorch saturates to E4M3FN, and to no other format. `arith.truncf` never does."""
    for op in ops.walk(module, "arith.truncf"):
        if ops.element_name(op.result) == _SATURATING:
            with ops.before(op):
                op.operands[0] = blocks.saturate(Val(op.operands[0]), _SATURATING).raw


def keep_special_values(module: ir.Operation) -> None:
    """In PyTorch a clamp keeps a NaN and the reciprocal of zero is infinite, unlike IREE's."""
    for op in ops.walk(module, "cf.assert"):
        if op.attributes["msg"].value == "unimplemented: tensor with zero element":
            op.erase()
    for op in ops.walk(module, "arith.select"):
        test = ops.producer(op.operands[0], "arith.cmpf")
        if test and list(test.operands) == [op.operands[2], op.operands[1]]:
            predicate = test.attributes["predicate"].value
            test.attributes["predicate"] = ops.attribute(int(_ORDERED.get(predicate, predicate)))
