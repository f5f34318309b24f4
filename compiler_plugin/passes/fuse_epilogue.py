"""`fuse-epilogue`: elementwise consumers move into the matmul's scalar region."""

from dataclasses import dataclass, field, replace

from iree.compiler import ir

from compiler_plugin.dialects import decoding, kernel_ops, scaled_matmul, scaling
from compiler_plugin.dialects.computation import Result
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.dialects.scaled_matmul import ScaledMatmul
from compiler_plugin.dialects.scaling import Scaled
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Apply, Expr, Load
from compiler_plugin.matching import binding, neighbours, tracing
from compiler_plugin.matching.digits import Axes, Index, Loop
from compiler_plugin.matching.tracing import Generic, Opaque, Tracer
from compiler_plugin.passes.base import Pass
from compiler_plugin.spec.formats import ELEMENT_BYTES
from compiler_plugin.spec.tensors import block_along


@dataclass(frozen=True)
class FuseEpilogue(Pass):
    """Fuse scales that are constant along K, and every elementwise op on a matmul's result."""

    name = "fuse-epilogue"

    def run(self, module: ir.Operation) -> None:
        # Last first: an op that joins two matmuls goes to the one that runs later.
        for op in reversed(ops.walk(module, scaled_matmul.NAME)):
            if any(map(ops.users, op.results)):
                fuse(op)
            else:
                op.erase()
        ops.run_upstream(module, "canonicalize", "cse")


def fuse(op: ir.Operation) -> None:
    """Replace one matmul, and the ops that can be fused into it, by a single matmul."""
    _Fusion(op, _sink_constant_scales(read_matmul(op))).run()


def _sink_constant_scales(matmul: ScaledMatmul) -> ScaledMatmul:
    """Move the operands' scales that are constant along K to the epilogue."""
    accumulator, factors, operands = scaled_matmul.accumulator(matmul.sum_type), [], []
    for operand in (matmul.lhs, matmul.rhs):
        if operand.scale and block_along(operand.scale.index, "k") is None:
            factors += decoding.scale_factors(operand.scale)
            operand = replace(operand, scale=None)
        operands.append(operand)
    scaled = Scaled(accumulator, tuple(factors)).build()
    epilogue = expressions.rewrite(
        matmul.epilogue, lambda node: scaled if node == accumulator else scaling.joined(node)
    )
    return replace(matmul, lhs=operands[0], rights=(operands[1],)).with_epilogue(epilogue)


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
class _Fusion:
    """The fusion of one matmul's epilogue. It scans forward, taking every op that can be fused."""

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

    def run(self) -> None:
        loops = {axis: Loop(self.matmul.static_size(axis)) for axis in self.matmul.result_axes}
        self.axes = Axes({axis: (loop,) if loop.digits else () for axis, loop in loops.items()})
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
        self._rebuild()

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
            if str(expr.type) not in ELEMENT_BYTES or self.axes.indexing(index) is None:
                raise Opaque("its result is not a matrix that a kernel can store")
        return computed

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

    def _rebuild(self) -> None:
        last = self.fused[-1]
        if stored := [value for value in self.values if self._escapes(value, self.fused)]:
            layouts = [self.axes.indexing(self.indices[value]) or () for value in stored]
            indexings = [binding.with_axes(layout, self.matmul.result_axes) for layout in layouts]
            results = tuple(map(Result, map(self._value, stored), indexings))
            late = [op for op in self.dependents if op.is_before_in_block(last)]
            with ops.before(last), self.op.location:
                new = replace(self.matmul, results=results).build()
                shaped = list(map(tensors.reshape, new.results, map(tensors.shape_of, stored)))
            kernel_ops.resolve_sizes(self.op, self.matmul)
            for old, value in zip(stored, shaped, strict=True):
                old.replace_all_uses_with(value)
            for op in late:
                op.move_before(last)
        neighbours.erase_unused([*self.fused, *map(ops.producer, self.views)])
