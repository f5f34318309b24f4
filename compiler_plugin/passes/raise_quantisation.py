"""`raise-quantisation`: a maximum over blocks, and what follows from it, become `fp8.quantise`."""

from contextlib import suppress
from dataclasses import dataclass, field

from iree.compiler import ir

from compiler_plugin.analysis.problems import plan_of
from compiler_plugin.dialects import indexed, kernel_ops, marks, quantiser, reductions
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.quantiser import Quantiser
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr
from compiler_plugin.matching import neighbours, quantisation, tracing
from compiler_plugin.matching.extremes import Extreme
from compiler_plugin.matching.quantisation import BlockTracer, Reduction
from compiler_plugin.matching.tracing import Generic, Opaque
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.formats import FLOAT8

_MOVES = (
    *tracing.RESHAPES,
    *tracing.BITCASTS,
    *("tensor.extract_slice", "tensor.extract", "tensor.from_elements"),
)


@dataclass(frozen=True)
class RaiseQuantisation(Pass):
    """Recognise quantisation, and the largest magnitude of a tensor, a row or a block."""

    name = "raise-quantisation"

    def run(self, module: ir.Operation) -> None:
        # Last first, so that a reduction in several steps is taken whole.
        for step in (_raise_maximum, _raise_cast):
            if sum(map(step, reversed(ops.walk(module, "linalg.generic")))):
                clean_up(module)


def _raise_maximum(op: ir.Operation) -> bool:
    used = [result for result in op.results if ops.users(result)]
    if len(used) == 1 and (extreme := Extreme.of(used[0])):
        with suppress(Opaque):
            return _Raising(used[0], Reduction.read(extreme)).run()
    return False


def _raise_cast(op: ir.Operation) -> bool:
    if len(op.results) != 1 or not _is_cast(op, op.result) or neighbours.follows_matmul(op):
        return False
    with ops.before(op):
        result = quantisation.scaled_cast(op.result)
        if (
            not result
            or _is_constant(result.value)
            or not neighbours.fits_one_kernel([result.value], 1)
        ):
            return False
        codes = Quantiser((result,)).build().result
        ops.replace(op, [tensors.reshape(codes, tensors.shape_of(op.result))])
    return True


def _is_constant(expr: Expr) -> bool:
    """Whether `expr` reads only constants, which IREE quantises once, at compile time."""
    return all(neighbours.is_constant(load.source) for load in expressions.loads([expr]))


def clean_up(module: ir.Operation) -> None:
    """Remove the ops, and the results of quantisers, that new quantisers have made needless."""
    for op, work in kernel_ops.walk(module):
        kernel_ops.resolve_sizes(op, work)
    ops.run_upstream(module, "resolve-shaped-type-result-dims", "canonicalize", "cse")
    for op in reversed(ops.walk(module, quantiser.NAME)):
        _drop_unused_results(op)
    ops.run_upstream(module, "canonicalize")


def _drop_unused_results(op: ir.Operation) -> None:
    """Drop a quantiser's unused results, such as a maximum that a later quantiser took over."""
    pairs = zip(op.results, Quantiser.read(op).results, strict=True)
    used = {value: result for value, result in pairs if ops.users(value)}
    if len(used) < len(op.results):
        with ops.before(op):
            kept = Quantiser(tuple(used.values())).build().results if used else ()
        for old, new in zip(used, kept, strict=True):
            old.replace_all_uses_with(new)
        op.erase()


@dataclass
class _Raising:
    """The raising of one maximum, with the elementwise ops that follow it, to a quantiser."""

    maximum: ir.Value
    reduction: Reduction
    #: The maximum, and what elementwise ops and reshapes make of it, each with the op that defines
    #: it.
    near: dict[ir.Value, ir.Operation] = field(default_factory=dict)
    #: Every op that depends on the maximum, in order.
    dependents: list[ir.Operation] = field(default_factory=list)
    #: The values that the new op replaces.
    stored: dict[ir.Value, Result] = field(default_factory=dict)

    def run(self) -> bool:
        op = self.maximum.owner.operation
        if _is_constant(self.reduction.summand):
            return False
        self._scan(op)
        is_amax = quantisation.is_magnitude(self.reduction.summand)
        try:
            tracer = self.reduction.tracer(set(self.near))
        except Opaque as reason:
            if is_amax:
                marks.leave_quantiser_to_iree(op, str(reason))
            return False
        inside, seen = set(self.near.values()), set[ir.Value]()
        for value in self.near:
            if any(_in_block(user, op.block) not in inside for user in ops.users(value)):
                self._need(value, tracer, seen)
        is_narrow = any(result.value.type.width <= 8 for result in self.stored.values())
        if not self.stored or not (is_amax or is_narrow):
            return False
        if not is_narrow:
            for cast in (op for value, op in self.near.items() if _is_cast(op, value)):
                marks.leave_quantiser_to_iree(
                    cast, "the cast is not laid out like the maximum's input"
                )
        self._replace(tracer)
        return True

    def _scan(self, first: ir.Operation) -> None:
        self.near[self.maximum] = first
        self.dependents.append(first)
        far: set[ir.Value] = set()
        for op in neighbours.following(first):
            used = neighbours.values_read(op)
            if used & far or used & self.near.keys():
                self.dependents.append(op)
                generic = Generic.of(op)
                is_plain = (
                    generic.is_elementwise if generic else op.name in _MOVES or Apply.accepts(op)
                )
                if is_plain and not used & far:
                    self.near.update(dict.fromkeys(op.results, op))
                else:
                    far.update(op.results)

    def _need(self, value: ir.Value, tracer: BlockTracer, seen: set[ir.Value]) -> None:
        """Have the quantiser store `value` if it can, or else the values that IREE computes it
        from.
        """
        if value in seen:
            return
        seen.add(value)
        result = tracer.result(value)
        values = [kept.value for kept in (*self.stored.values(), result) if kept]
        # Each maximum counts as a binding, since a whole tensor's passes between two kernels.
        if result and neighbours.fits_one_kernel(
            values, len(values) + len(reductions.within(values))
        ):
            self.stored[value] = result
        elif value != self.maximum:
            used = neighbours.values_read(self.near[value])
            for operand in filter(used.__contains__, self.near):
                self._need(operand, tracer, seen)

    def _replace(self, tracer: BlockTracer) -> None:
        last = max((self.near[value] for value in self.stored), key=self.dependents.index)
        distinct = list(dict.fromkeys(self.stored.values()))
        with ops.before(last), self.dependents[0].location:
            values = dict(zip(distinct, _build(Quantiser(tracer.bind(distinct))), strict=True))
        for op in self.dependents[: self.dependents.index(last)]:
            op.move_before(last)
        for old, result in self.stored.items():
            uses = ops.uses(old)
            with ir.InsertionPoint.after(self.near[old]), self.near[old].location:
                ops.redirect(uses, tensors.reshape(values[result], tensors.shape_of(old)))
        neighbours.erase_unused(set(self.near.values()))


def _is_cast(op: ir.Operation, result: ir.Value) -> bool:
    return op.name == "linalg.generic" and ops.element_name(result) in FLOAT8


def _in_block(op: ir.Operation, block: ir.Block) -> ir.Operation:
    """`op`, or the op of `block` that holds it."""
    while op.block != block and op.parent.parent is not None:
        op = op.parent
    return op


def _build(work: Quantiser) -> list[ir.Value]:
    """Build a quantiser, or two if it scales by the maximum of a large tensor.

    No element of such a tensor can be scaled until a kernel has seen them all.
    """
    matrices = [result for result in work.results if result.is_matrix]
    if not (plan_of(work).parts and matrices):
        return list(work.build().results)
    found = reductions.within(matrix.value for matrix in matrices)
    scalars = [result for result in work.results if not result.is_matrix]
    first = list(dict.fromkeys([*scalars, *(Result(maximum, ()) for maximum in found)]))
    values = dict(zip(first, Quantiser(tuple(first)).build().results, strict=True))
    known: dict[Expr, Expr] = {
        maximum: indexed.load(values[Result(maximum, ())], ()) for maximum in found
    }
    second = expressions.substitute([matrix.value for matrix in matrices], known)
    values.update(zip(matrices, Quantiser(tuple(map(Result, second))).build().results, strict=True))
    return [values[result] for result in work.results]
