"""Grows a matmul's epilogue by the elementwise ops that follow it."""

from dataclasses import dataclass, field
from typing import ClassVar

from iree.compiler import ir

from compiler_plugin.dialects import kernel_ops
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load
from compiler_plugin.matching import binding, neighbours, tracing
from compiler_plugin.matching.digits import Axes, Index, Loop
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer
from compiler_plugin.spec.formats import ELEMENT_BYTES
from compiler_plugin.spec.tensors import Indexing


@dataclass(frozen=True)
class _Fused(Expr):
    """A placeholder for a value that the epilogue already computes, whose leaves are bound."""

    value: ir.Value


@dataclass
class _InputTracer(Tracer):
    """A tracer that also fuses the producers of an epilogue's inputs, such as `beta * C`."""

    axes: Axes

    def accepts(self, expr: Expr, read: Load) -> bool:
        return binding.can_bind(expr, self.axes)

    def through(self, generic: Generic, result: int, index: Index) -> Expr:
        if len(ops.children(ops.body(generic.op))) > 1:
            if neighbours.follows_matmul(generic.op):
                raise Opaque("it belongs in another matmul's epilogue")
            is_full = len(self.axes.indexing(index) or ()) >= 2
            if is_full and len(set(ops.users(generic.op.results[result]))) > 1:
                raise Opaque("it is in memory anyway")
        return super().through(generic, result, index)


@dataclass
class Fusion:
    """The fusion of one matmul's epilogue. It scans forward, taking every op that can be fused."""

    has_periods: ClassVar[bool] = False

    op: ir.Operation
    matmul: ScaledMatmul
    #: For each tensor that the epilogue computes, the index of the current element, and its value.
    indices: dict[ir.Value, Index] = field(default_factory=dict)
    values: dict[ir.Value, Expr] = field(default_factory=dict)
    #: For each reshape of a tensor that the epilogue computes, that tensor.
    views: dict[ir.Value, ir.Value] = field(default_factory=dict)
    fused: list[ir.Operation] = field(default_factory=list)
    #: The ops that need a result in memory, and so must come after the new matmul.
    dependents: list[ir.Operation] = field(default_factory=list)

    def scan(self) -> None:
        """Find the ops to fuse. Only `rebuild` replaces them."""
        loops = {axis: Loop(self.matmul.static_size(axis)) for axis in self.matmul.result_axes}
        own = {axis: (loop,) if loop.digits else () for axis, loop in loops.items()}
        self.axes = Axes(own, self.has_periods)
        for value, result in zip(self.op.results, self.matmul.results, strict=True):
            self.indices[value] = tuple(loops[dim.axis].digits for dim in result.indexing)
            self.values[value] = result.value
        self.fused.append(self.op)
        kernel_ops.resolve_sizes(self.op, self.matmul)

        in_memory: set[ir.Value] = set()
        for op in neighbours.following(self.op):
            used = neighbours.values_read(op)
            if not used & (self.indices.keys() | in_memory):
                continue
            if used & in_memory or not self._absorb(op):
                self.dependents.append(op)
                in_memory.update(op.results)

    def _absorb(self, op: ir.Operation) -> bool:
        """Fuse `op` into the epilogue if it can be fused, and say whether it was."""
        if op.name in tracing.RESHAPES and op.operands[0] in self.indices:
            source = op.operands[0]
            index = tracing.reshape_index(op, self.indices[source], to=op.result)
            if index is not None:
                self.indices[op.result] = index
                self.views[op.result] = self.views.get(source, source)
                self.dependents.append(op)
            return index is not None
        try:
            with ops.before(op):
                computed = self._read(op)
        except Opaque:
            return False
        everything = [*self.values.values(), *(expr for expr, _ in computed)]
        operands = len(self.matmul.operands) - len(self.matmul.inputs)
        stored = len(computed) + sum(
            self._escapes(value, [*self.fused, op]) for value in self.values
        )
        if not neighbours.fits_one_kernel(everything, operands + stored):
            return False
        for value, (expr, index) in zip(op.results, computed, strict=True):
            self.values[value], self.indices[value] = expr, index
        self.fused.append(op)
        return True

    def _read(self, op: ir.Operation) -> list[tuple[Expr, Index]]:
        """For each result of an elementwise op, its expression in the epilogue and its index."""
        computed: list[tuple[Expr, Index]]
        if op.name == "tensor.bitcast":
            source = op.operands[0]
            cast = Apply(op.result.type.element_type, "arith.bitcast", (self._value(source),))
            computed = [(cast, self.indices[source])]
        elif (generic := Generic.of(op)) and generic.is_elementwise:
            computed = self._read_generic(generic)
        else:
            raise Opaque("it is not elementwise")
        for expr, index in computed:
            if str(expr.type) not in ELEMENT_BYTES or not self._can_hold(index):
                raise Opaque("its result is not a matrix that a kernel can store")
        return computed

    def _can_hold(self, index: Index) -> bool:
        """Whether the epilogue may compute a tensor whose current element is at `index`."""
        return self.axes.indexing(index) is not None

    def _read_generic(self, generic: Generic) -> list[tuple[Expr, Index]]:
        operands = list(generic.op.operands)
        ours = [n for n, value in enumerate(operands) if value in self.indices and generic.reads(n)]
        if not ours or neighbours.captured(generic.op) & self.indices.keys():
            raise Opaque("it gathers from the result")
        counters = generic.counters(ours[0], self.indices[operands[ours[0]]])
        if len(counters) < len(generic.extents()):
            raise Opaque("it broadcasts the result")
        if any(generic.index(n, counters) != self.indices[operands[n]] for n in ours):
            raise Opaque("it reads the result at two different places")

        def given(number: int) -> Expr | None:
            value = operands[number]
            return _Fused(ops.element_of(value.type), value) if number in ours else None

        bound = binding.bind(_InputTracer(self.axes).body(generic, counters, given), self.axes)
        exprs = expressions.rewrite(
            bound, lambda n: self._value(n.value) if isinstance(n, _Fused) else n
        )
        outputs = range(generic.input_count, len(operands))
        return list(zip(exprs, (generic.index(n, counters) for n in outputs), strict=True))

    def _value(self, value: ir.Value) -> Expr:
        return self.values[self.views.get(value, value)]

    def _escapes(self, value: ir.Value, fused: list[ir.Operation]) -> bool:
        """Whether something that is not fused uses `value`, or a reshape of it."""
        for user in ops.users(value):
            is_view = len(user.results) == 1 and user.result in self.views
            if self._escapes(user.result, fused) if is_view else user not in fused:
                return True
        return False

    @property
    def stored(self) -> list[ir.Value]:
        """The tensors that the fused matmul must write."""
        return [value for value in self.values if self._escapes(value, self.fused)]

    @property
    def fused_matmul(self) -> ScaledMatmul:
        layouts = (self._layout(value) for value in self.stored)
        indexings = [binding.with_axes(layout, self.matmul.result_axes) for layout in layouts]
        values = map(self._value, self.stored)
        return self.matmul.with_results(list(map(Result, values, indexings)))

    def _layout(self, value: ir.Value) -> Indexing:
        return self.axes.indexing(self.indices[value]) or ()

    def _shaped(self, result: ir.Value, like: ir.Value) -> ir.Value:
        """Build the tensor `like` from the result that holds its elements."""
        return tensors.reshape(result, tensors.shape_of(like))

    def rebuild(self) -> None:
        last = self.fused[-1]
        if stored := self.stored:
            late = [op for op in self.dependents if op.is_before_in_block(last)]
            with ops.before(last), self.op.location:
                shaped = list(map(self._shaped, self.fused_matmul.build().results, stored))
            kernel_ops.resolve_sizes(self.op, self.matmul)
            for old, value in zip(stored, shaped, strict=True):
                old.replace_all_uses_with(value)
            for op in late:
                op.move_before(last)
        neighbours.erase_unused([*self.fused, *map(ops.producer, self.views)])
