"""`fuse-norms`: an RMSNorm or a LayerNorm, and the add before it, move into the quantiser after it.

There is no pattern for a norm. Each of a quantiser's inputs is traced back, and a sum along the row
of the element at hand becomes `fp8.row_sum`.
"""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.analysis.problems import plan_of
from compiler_plugin.dialects import quantiser, reductions, scaled_matmul
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, is_op
from compiler_plugin.matching import binding, digits, neighbours
from compiler_plugin.matching.digits import Axes, Index, Loop
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.raise_quantisation import clean_up
from compiler_plugin.spec.formats import ELEMENT_BYTES
from compiler_plugin.spec.tensors import block_along


@dataclass(frozen=True)
class FuseNorms(Pass):
    """Compute the row sums that a quantiser depends on in its kernel, which reads a row once."""

    name = "fuse-norms"

    def run(self, module: ir.Operation) -> None:
        if sum(map(_fuse, ops.walk(module, quantiser.NAME))):
            clean_up(module)


def _fuse(op: ir.Operation) -> bool:
    work = Quantiser.read(op)
    if "g" in work.axes or not _stays_within_rows(work):
        return False
    tracer = _RowTracer(*(Loop(work.static_size(axis)) for axis in "mn"))
    traced = {read: tracer.input(read) for read in work.inputs}
    traced = {read: expr for read, expr in traced.items() if reductions.within([expr])}
    if not traced:
        return False
    shared = tracer.needed_after(op, list(traced.values()))
    with ops.before(op):
        bound = binding.bind([*traced.values(), *shared.values()], tracer.axes)
        known: dict[Expr, Expr] = dict(zip(traced, bound, strict=False))
        own = expressions.substitute(reductions.within_rows(work.epilogue), known)
        fused = Quantiser((*work.with_epilogue(own).results, *map(Result, bound[len(traced) :])))
        if plan_of(fused).loops or not neighbours.fits_one_kernel(
            fused.epilogue, len(fused.results)
        ):
            return False
        results = list(fused.build().results)
        for old, new in zip(shared, results[len(work.results) :], strict=True):
            ops.redirect(_uses_after(op, old), tensors.reshape(new, tensors.shape_of(old)))
    ops.replace(op, results[: len(work.results)])
    return True


def _stays_within_rows(work: Quantiser) -> bool:
    """Whether rows have a known length, and no maximum reaches from one row into another."""
    blocks = map(reductions.block_of, reductions.within(work.epilogue))
    is_by_row = work.static_size("m") == 1 or all(block_along(b, "m") == 1 for b in blocks)
    return is_by_row and bool(work.static_size("n"))


def _uses_after(op: ir.Operation, value: ir.Value) -> list[tuple[ir.Operation, int]]:
    return [use for use in ops.uses(value) if _is_after(op, use[0].operation)]


def _is_after(op: ir.Operation, other: ir.Operation) -> bool:
    is_sibling = other.block == op.block and other != op
    return bool(is_sibling and other.name != "tensor.dim" and op.is_before_in_block(other))


@dataclass
class _RowTracer(Tracer):
    """Traces an element at row `m` and column `n`, and through sums along that row."""

    m: Loop
    n: Loop

    @property
    def axes(self) -> Axes:
        return Axes({a: (loop,) if loop.digits else () for a, loop in self._loops.items()})

    @property
    def _loops(self) -> dict[str, Loop]:
        return {"m": self.m, "n": self.n}

    def input(self, read: Load) -> Expr:
        """Trace one of the quantiser's inputs, unless it has a value for each block."""
        if any(dim.block > 1 for dim in read.index):
            return read
        return self.element(read.source, tuple(self._loops[dim.axis].digits for dim in read.index))

    def accepts(self, expr: Expr, read: Load) -> bool:
        return binding.can_bind(expr, self.axes)

    def through(self, generic: Generic, result: int, index: Index) -> Expr:
        if not generic.is_elementwise:
            return self._row_sum(generic, index)
        expr = super().through(generic, result, index)
        # A residual add, say, is better done where its other operand is still in registers.
        matrices = {
            load.source for load in expressions.loads([expr]) if self._is_matrix(load.index)
        }
        is_unary = len(matrices) == 1 and not any(map(_is_matmul_result, matrices))
        if neighbours.follows_matmul(generic.op) and not (is_unary or reductions.within([expr])):
            raise Opaque("it belongs in a matmul's epilogue")
        return expr

    def _is_matrix(self, index: Index) -> bool:
        return digits.flatten(index) == (*self.m.digits, *self.n.digits)

    def _row_sum(self, generic: Generic, index: Index) -> Expr:
        if len(generic.op.results) > 1 or digits.flatten(index) != self.m.digits:
            raise Opaque("it is not one value for the element's own row")
        counters = generic.counters(generic.input_count, index)
        summed = {p: size for p, size in enumerate(generic.extents()) if p not in counters}
        if list(summed.values()) != [self.n.extent] or ops.element_name(generic.op.result) != "f32":
            raise Opaque("it is not an f32 reduction of one row")
        running = Accumulator(ops.type_named("f32"))
        (update,) = self.body(
            generic,
            counters | dict.fromkeys(summed, self.n.digits),
            lambda number: running if number == generic.input_count else None,
        )
        terms = [term for term in update.operands if term != running]
        if (
            not is_op(update, "arith.addf")
            or len(terms) != 1
            or running in expressions.nodes(terms)
        ):
            raise Opaque("it is not a sum")
        initial = self.element(generic.op.operands[generic.input_count], index)
        return expressions.binary("arith.addf", initial, reductions.row_sum(terms[0]))

    def needed_after(self, op: ir.Operation, roots: list[Expr]) -> dict[ir.Value, Expr]:
        """The matrices on the way to `roots` that later ops read too, such as a residual stream."""
        nodes = set(expressions.nodes(roots))
        traced = {
            read.source: self.element(read.source, read.index)
            for read in self.passed
            if self._is_matrix(read.index)
        }
        return {
            value: expr
            for value, expr in traced.items()
            if expr in nodes and _is_work(expr) and _uses_after(op, value)
        }


def _is_matmul_result(value: ir.Value) -> bool:
    return ops.producer(neighbours.unshaped(value), scaled_matmul.NAME) is not None


def _is_work(expr: Expr) -> bool:
    """Whether an expression is worth storing: it is no constant, and no mere read."""
    core = expr.operands[0] if is_op(expr, "arith.extf") else expr
    is_storable = str(expr.type) in ELEMENT_BYTES
    return is_storable and isinstance(core, Apply) and bool(expressions.loads([core]))
