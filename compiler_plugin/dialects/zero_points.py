"""Takes zero points out of an exact sum, since `code - zero` does not fit in a byte.

sum (a - x)(b - y)  =  sum a b  -  y sum a  -  x (sum b - K y)
"""

from dataclasses import replace

from iree.compiler.dialects import linalg

from compiler_plugin.dialects import decoding, indexed, scaled_matmul
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Expr, binary
from compiler_plugin.ir.values import as_val
from compiler_plugin.planning.problem import MN, Dim


def moved_to_epilogue(matmul: ScaledMatmul) -> ScaledMatmul:
    """The same results from a matmul without them. It builds the sums of rows that it reads."""
    plain = replace(matmul, lhs=replace(matmul.lhs, zero=None), rhs=replace(matmul.rhs, zero=None))
    x, y = (each.zero and decoding.number(each.zero, "i32") for each in (matmul.lhs, matmul.rhs))
    total = accumulator = scaled_matmul.accumulator("i32")

    def less(value: Expr, a: Expr, b: Expr) -> Expr:
        return binary("arith.subi", value, binary("arith.muli", a, b))

    if y:
        total = less(total, y, _row_sums(plain, "m"))
    if x:
        columns = _row_sums(plain.transposed(), "n")
        if y:
            columns = less(columns, y, indexed.load(as_val(matmul.size("k")).raw, ()))
        total = less(total, x, columns)
    values = expressions.rewrite(
        plain.epilogue, lambda node: total if node == accumulator else node
    )
    note = "integer zero points need the sums of the other operand's rows, which are taken first"
    return replace(plain.with_epilogue(values), notes=(*matmul.notes, note))


def _row_sums(matmul: ScaledMatmul, axis: str) -> Expr:
    """Of the left operand, as a vector along `axis`. They are its product with ones."""
    empty = tensors.empty([1, matmul.size("k")], ops.type_named("i8"))
    ones = linalg.fill(as_val(1, "i8").raw, outs=[empty])
    rhs = Operand(indexed.load(ones, (Dim("n"), Dim("k")), ops.type_named("si8")))
    stack = indexed.spec(matmul.lhs.data).stack
    results = (Result(scaled_matmul.accumulator("i32"), stack + MN),)
    sums = ScaledMatmul(matmul.lhs, rhs, results, sum_type="i32").build().result
    vector = tensors.reshape(sums, matmul.shape((*stack, Dim("m"))))
    return indexed.load(vector, (*stack, Dim(axis)))
