"""`recode`: weights and quantisers' codes get the chip's own FP8 format before a kernel loads them.

gfx942 multiplies E4M3FNUZ, and nearly every checkpoint holds E4M3FN. The two differ in their bias
and in three codes, so a tensor keeps its bits but for those, and the sums make up the factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from iree.compiler import ir
from iree.compiler.dialects import arith

from compiler_plugin.analysis.problems import problem_of
from compiler_plugin.dialects import kernel_ops, quantiser, routing, scaled_matmul, scaling
from compiler_plugin.dialects.matmul_reader import matmuls_in, read_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Factor, Scaled
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load, binary, literal
from compiler_plugin.matching import neighbours, tracing
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.staging import Staging, stage
from compiler_plugin.spec.formats import FLOAT8, Specials
from compiler_plugin.targets import Gpu

#: E4M3FN's negative zero, which is the only NaN of an FNUZ format.
_SIGN = 0x80
#: The ops that only move codes.
_KEEP_CODES = (*tracing.RESHAPES, routing.GATHER)


@dataclass(frozen=True)
class Recode(Pass):
    """Convert an operand where it is made, if a kernel would otherwise do so in its main loop.

    IREE converts a constant as it compiles, and a parameter as the module loads.
    """

    name = "recode"
    target: Gpu
    portable_arguments: tuple[int, ...] = ()

    def run(self, module: ir.Operation) -> None:
        if not self.target.recoded:
            return
        for op in ops.walk(module, quantiser.NAME):
            self._write_recoded(op)
        # Matmuls of one block share the copy of an operand.
        copy = cache(lambda block, source, stored, own: _copy(source, stored, own))
        for op, stored in matmuls_in(module):
            with ops.before(op):
                matmul = stored
                for axis, staging in self._to_recode(stored).items():
                    source = _data(stored, axis).source
                    if self._is_portable(source):
                        codes = tensors.bitcast(source, tensors.shape_of(source), staging.element)
                        matmul = _reading(matmul, axis, codes, staging)
                    elif neighbours.is_constant(source):
                        codes = copy(op.block, source, staging.stored.element, staging.element)
                        matmul = _reading(matmul, axis, codes, staging)
            if matmul is not stored:
                kernel_ops.rebuild(op, matmul)

    def _is_portable(self, codes: ir.Value) -> bool:
        whole = neighbours.unshaped(codes)
        is_argument = (
            isinstance(whole.owner, ir.Block) and whole.owner.owner.operation.name in ops.FUNCTIONS
        )
        return is_argument and ir.BlockArgument(whole).arg_number in self.portable_arguments

    def _to_recode(self, matmul: ScaledMatmul) -> dict[str, Staging]:
        """The operands that the loader would convert to another FP8 format, by axis."""
        pairs, problem = self.target.recoded, problem_of(matmul)
        if dict(pairs).keys().isdisjoint((problem.lhs.element, problem.rhs.element)):
            return {}
        operands = stage(problem, self.target).operands.items()
        return {axis: one for axis, one in operands if (one.stored.element, one.element) in pairs}

    def _write_recoded(self, op: ir.Operation) -> None:
        """Recode each of a quantiser's results that only kernels would see, and would recode."""
        work = kernel_ops.read(op)
        values = work.epilogue
        for number, result in enumerate(op.results):
            views = list(_views(result))
            own = self.target.multiplied_as(stored := ops.element_name(result))
            if stored == own or not (readers := self._readers(views)):
                continue
            for view in views:
                view.set_type(ops.with_element(view.type, ops.type_named(own)))
            for user, matmul in readers:
                for axis, staging in self._to_recode(matmul).items():
                    if (source := _data(matmul, axis).source) in views:
                        matmul = _reading(matmul, axis, source, staging)
                kernel_ops.rebuild(user, matmul)
            values[number] = _recoded(values[number], stored, own)
        if values != work.epilogue:
            kernel_ops.rebuild(op, work.with_epilogue(values))

    def _readers(self, views: list[ir.Value]) -> list[tuple[ir.Operation, ScaledMatmul]]:
        """The matmuls that would recode a tensor, last first. None, if it has any other use."""
        users = [user for view in views for user in ops.users(view)]
        users = [user for user in users if user.name not in (*_KEEP_CODES, "tensor.dim")]
        if any(user.name != scaled_matmul.NAME for user in users):
            return []
        in_order = ops.walk(views[0].owner.operation.parent, scaled_matmul.NAME)
        readers = [(op, read_matmul(op)) for op in reversed(in_order) if op in users]
        recoded = (_data(one, axis) for _, one in readers for axis in self._to_recode(one))
        return readers if sum(read.source in views for read in recoded) == len(users) else []


def _views(value: ir.Value) -> Iterator[ir.Value]:
    """A tensor, and all that is only moved from it."""
    yield value
    for user in ops.users(value):
        if user.name in _KEEP_CODES:
            yield from _views(user.result)


def _data(matmul: ScaledMatmul, axis: str) -> Load:
    return (matmul.lhs if axis == "m" else matmul.rhs).data


def _reading(matmul: ScaledMatmul, axis: str, codes: ir.Value, staging: Staging) -> ScaledMatmul:
    """The matmul with recoded `codes` for one operand, and with its sums scaled to match."""
    data = Load(ops.type_named(staging.element), codes, _data(matmul, axis).index)
    if axis == "m":
        matmul = replace(matmul, lhs=replace(matmul.lhs, data=data))
    else:
        matmul = replace(matmul, rights=(replace(matmul.rhs, data=data),))
    sums = scaled_matmul.accumulator()
    factor = literal(staging.factor, sums.type)
    if any(scaled.value == sums for scaled in scaling.within(matmul.epilogue)):
        true_sums = Scaled(sums, (Factor(factor),)).build()
    else:
        true_sums = binary("arith.mulf", sums, factor)
    values = expressions.substitute(matmul.epilogue, {sums: true_sums})
    return matmul.with_epilogue(expressions.rewrite(values, scaling.joined))


def _recoded(code: Expr, stored: str, own: str) -> Expr:
    """A code of the `stored` format as one of the chip's `own` FNUZ format."""
    byte = ops.type_named("i8")
    bits: Expr = code if code.type == byte else Apply(byte, "arith.bitcast", (code,))
    if FLOAT8[stored].specials is not Specials.FNUZ:
        sign, ones = literal(-_SIGN, byte), literal(-1, byte)
        is_nan = expressions.compare(arith.CmpIPredicate.eq, binary("arith.ori", bits, sign), ones)
        is_zero = expressions.compare(arith.CmpIPredicate.eq, bits, sign)
        bits = expressions.select(is_nan, sign, expressions.select(is_zero, literal(0, byte), bits))
    return Apply(ops.type_named(own), "arith.bitcast", (bits,))


def _copy(source: ir.Value, stored: str, own: str) -> ir.Value:
    """Build a recoded copy of a tensor."""
    whole = ir.AffineMap.get_identity(source.type.rank)
    empty = tensors.empty(tensors.shape_of(source), ops.type_named(own))
    code = _recoded(Load(source.type.element_type, source, ()), stored, own)
    (copy,) = tensors.generic(
        [(source, whole)], [(empty, whole)], lambda x: expressions.build([code], lambda _: x[0])
    )
    return copy
