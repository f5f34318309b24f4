"""`lower-to-linalg`: on a CPU, the matmul goes back to IREE in a form that it runs well."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import (
    attention,
    attention_as_linalg,
    decoding,
    evaluation,
    indexed,
    quantiser,
    quantiser_as_linalg,
    routing,
    routing_as_linalg,
    scaling,
    sparsity,
)
from compiler_plugin.dialects.matmul_reader import matmuls_in
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.control import loop
from compiler_plugin.ir.values import Int, Val, as_val, clamped, minimum
from compiler_plugin.kernels import cpu_kernel
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.range_checks import sum_range
from compiler_plugin.spec.tensors import MN, Dim, Indexing
from compiler_plugin.targets import Cpu, Target


@dataclass(frozen=True)
class LowerToLinalg(Pass):
    """Widen and scale each operand once, multiply them, and apply the epilogue.

    Where the rows are or may be few, `cpu_kernel` multiplies by the weights as they are stored.
    """

    name = "lower-to-linalg"
    target: Target | None = None
    #: The program's devices may be of several kinds, so it can have no kernel for a CPU.
    single_dispatch: bool = False

    def run(self, module: ir.Operation) -> None:
        expand_all_but_matmuls(module)
        for op, matmul in matmuls_in(module):
            with ops.before(op):
                keeps_type = _sum_type(matmul) != "f64" or cpu_kernel.KEEPS_F64 in module.attributes
                has_kernel = cpu_kernel.applies(matmul) and keeps_type and not self.single_dispatch
                if has_kernel and isinstance(self.target, Cpu):
                    ops.replace(op, _with_kernel(module, matmul, self.target))
                else:
                    ops.replace(op, _expand(matmul))


def expand_all_but_matmuls(module: ir.Operation) -> None:
    """Replace each routing op, quantiser and attention by the plain linalg that defines it."""
    for op in ops.walk(module, *routing.NAMES):
        with ops.before(op):
            ops.replace(op, routing_as_linalg.expand(routing.read(op)))
    for op in ops.walk(module, quantiser.NAME):
        with ops.before(op):
            ops.replace(op, quantiser_as_linalg.expand(quantiser.Quantiser.read(op)))
    for op in ops.walk(module, attention.NAME):
        with ops.before(op):
            ops.replace(op, [attention_as_linalg.expand(attention.Attention.read(op))])


def _with_kernel(module: ir.Operation, matmul: ScaledMatmul, cpu: Cpu) -> list[ir.Value]:
    """Build a matmul's results with only its left operand widened in memory."""
    groups = matmul.groups and _row_groups(matmul.groups.bounds.source, matmul.size("m"))
    rows = indexed.load(_widened(matmul, matmul.lhs, "mk", groups), (Dim("m"), Dim("k")))
    sums = cpu_kernel.sums(module, matmul, rows, sparsity.expanded(matmul.rhs), cpu)
    return evaluation.epilogue(matmul, indexed.load(sums, MN), groups)


def _sum_type(matmul: ScaledMatmul) -> str:
    """The type to multiply in: f64 where our order of scaling could leave f32's range."""
    problem = problem_of(matmul)
    is_reordered = problem.scales or scaling.within(matmul.epilogue)
    needs_range = problem.sum_type == "f32" and not sum_range(problem).fits_f32
    return "f64" if is_reordered and needs_range else matmul.sum_type


def _expand(matmul: ScaledMatmul) -> list[ir.Value]:
    """Build a matmul's results in linalg. With counts, all rows are computed, as in a batch."""
    if matmul.groups and "g" not in matmul.result_axes:
        return _expand_by_offsets(matmul, matmul.groups.bounds.source)
    batch, layout = matmul.result_axes[:-2], tuple(map(Dim, matmul.result_axes))
    if matmul.static_size("m") == 1 and matmul.rhs.data.index[-1].axis == "k":
        return evaluation.epilogue(matmul, indexed.load(_one_row(matmul, layout), layout))
    operands = (
        _widened(matmul, matmul.lhs, batch + "mk"),
        _widened(matmul, matmul.rhs, batch + "kn"),
    )
    zeros = tensors.zeros(matmul.shape(layout), ops.type_named(_sum_type(matmul)))
    sums = (linalg.batch_matmul if batch else linalg.matmul)(*operands, outs=[zeros])
    return evaluation.epilogue(matmul, indexed.load(tensors.barrier(sums), layout))


def _one_row(matmul: ScaledMatmul, layout: Indexing) -> ir.Value:
    """Build the sums of a single row. Each weight is used once, so it is widened as it is read."""
    axes, element = matmul.result_axes[:-2] + "mk", _sum_type(matmul)
    row = indexed.load(_widened(matmul, matmul.lhs, axes), tuple(map(Dim, axes)))
    weight, domain = (
        decoding.dequantised(sparsity.expanded(matmul.rhs), element),
        (*layout, Dim("k")),
    )
    term = expressions.binary("arith.muli" if element == "i32" else "arith.mulf", row, weight)
    return tensors.unfused(evaluation.summed(term, domain, matmul.shape(domain)).source)


def _widened(
    matmul: ScaledMatmul, operand: Operand, axes: str, row_groups: ir.Value | None = None
) -> ir.Value:
    """Build an operand's dequantised matrix, with its dimensions in the order of `axes`."""
    value = decoding.dequantised(sparsity.expanded(operand), _sum_type(matmul))
    layout = tuple(map(Dim, axes))
    (matrix,) = evaluation.evaluate([(value, layout)], layout, matmul.shape(layout), row_groups)
    # Or IREE would fuse the conversion into the matmul, and repeat it for every tile.
    return tensors.barrier(matrix)


def _expand_by_offsets(matmul: ScaledMatmul, offsets: ir.Value) -> list[ir.Value]:
    """Build a grouped matmul with offsets as a loop, with a matmul for each group's rows."""
    g, m, n, k = map(matmul.size, "gmnk")
    row_groups, element = _row_groups(offsets, m), ops.type_named(_sum_type(matmul))
    lhs, rhs = _widened(matmul, matmul.lhs, "mk", row_groups), _widened(matmul, matmul.rhs, "gkn")
    with loop(0, g, carry=(Val(tensors.zeros([m, n], element)), as_val(0))) as group:
        (sums, first), number = group.carry, group.index.to("index")
        end = clamped(Val(tensor.extract(offsets, [number.raw])), first, as_val(m))
        start, count = first.to("index"), (end - first).to("index")
        weights = tensors.reshape(tensors.corner(rhs, [1, k, n], number), [k, n])
        rows = tensors.corner(lhs, [count, k], start)
        product = linalg.matmul(rows, weights, outs=[tensors.zeros([count, n], element)])
        group.carry = Val(tensors.placed(product, sums.raw, start)), end
    sums_read = indexed.load(tensors.barrier(group.carry[0].raw), MN)
    return evaluation.epilogue(matmul, sums_read, row_groups)


def _row_groups(offsets: ir.Value, rows: Int) -> ir.Value:
    """Build the group of each row: the first group that ends after it, or else the last group."""
    last = as_val(tensors.size_of(offsets, 0) - 1)
    start = linalg.fill(last.raw, outs=[tensors.empty([rows], last.type)])

    def step(elements: list[Val]) -> list[Val]:
        end, found = elements
        row, group = (Val(linalg.IndexOp(dim).result).to("i32") for dim in range(2))
        return [minimum(found, (row < clamped(end, 0, as_val(rows))).select(group, found))]

    by_row, by_group = (indexed.affine_map((Dim(axis),), "mg") for axis in "mg")
    (row_groups,) = tensors.generic([(offsets, by_group)], [(start, by_row)], step, reductions=1)
    return tensors.barrier(row_groups)
