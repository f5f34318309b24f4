"""Restores the meaning of NaNs, infinities and zeros, which IREE's importer loses."""

from iree.compiler import ir
from iree.compiler.dialects.arith import CmpFPredicate

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, apply

#: The messages of IREE's assertions to drop. The reciprocal of zero is infinite, and `check-values`
#: has a better message for the others.
_DROPPED_ASSERTIONS = (
    "unimplemented: tensor with zero element",
    "index must be smaller than dim size",
    "index must be larger or equal to 0",
)


def keep_nans(module: ir.Operation) -> None:
    """Make maxima, minima and clamps keep either operand's NaN.

    IREE writes them as a select that keeps only one's.
    """
    for op in ops.walk(module, "arith.select"):
        test = ops.producer(op.operands[0], "arith.cmpf")
        if not test or ops.users(test.result) != [op] or {*test.operands} != {*op.operands[1:]}:
            continue
        given = CmpFPredicate(test.attributes["predicate"].value).name
        if given[1:] not in ("GT", "LT"):
            continue
        is_swapped = test.operands[0] != op.operands[1]
        if ops.producer(test.operands[1], "arith.constant"):
            # A NaN can only be the first operand, and the comparison must choose that one.
            wanted = CmpFPredicate[("O" if is_swapped else "U") + given[1:]]
            test.attributes["predicate"] = ops.attribute(int(wanted))
        else:
            name = "arith.maximumf" if (given[1:] == "GT") != is_swapped else "arith.minimumf"
            with ops.before(op):
                ops.replace(op, [apply(name, *map(Val, test.operands)).raw])


def review_assertions(module: ir.Operation) -> None:
    """Drop IREE's needless assertions, and make the others say where they are."""
    for op in ops.walk(module, "cf.assert"):
        message, where = op.attributes["msg"].value, ops.describe_location(op.location)
        if message in _DROPPED_ASSERTIONS:
            op.erase()
        elif where and not message.startswith(where):
            op.attributes["msg"] = ops.attribute(f"{where}: {message}")


def narrow_python_floats(module: ir.Operation) -> None:
    """Compute with a Python float in the tensor's type, as the frameworks do, and not in f64."""
    for test in ops.walk(module, "arith.cmpf"):
        if ops.element_name(test.operands[0]) != "f64":
            continue
        widened = filter(None, (ops.producer(operand, "arith.extf") for operand in test.operands))
        elements = {ops.element_name(extension.operands[0]) for extension in widened}
        if len(elements) == 1 and elements <= {"f16", "bf16"}:
            with ops.before(test):
                for number, operand in enumerate(test.operands):
                    test.operands[number] = Val(operand).to(*elements).raw
    if any(ops.element_name(result) == "f64" for op in ops.walk(module) for result in op.results):
        ops.run_upstream(module, "iree-input-conversion-demote-f64-to-f32", "canonicalize")
