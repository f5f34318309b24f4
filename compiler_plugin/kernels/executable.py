"""Wraps a kernel in a `hal.executable`, and calls it with `flow.dispatch`."""

from dataclasses import dataclass
from itertools import count

from iree.compiler import ir

from compiler_plugin.dialects.computation import Computation
from compiler_plugin.gpu.arguments import Arguments, GlobalTensor
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.memory import GLOBAL, Pointer
from compiler_plugin.ir.values import Int, Val, apply, as_val, maximum
from compiler_plugin.kernels.kernel import Launchable
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import ELEMENT_BITS
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import iree_attributes

_VARIANT = "variant"


@dataclass(frozen=True)
class _Interface:
    """The order of a kernel's arguments. IREE passes buffers, and then 32-bit constants."""

    op: Computation

    @property
    def tensors(self) -> list[Load]:
        return [each for each in self.op.operands if isinstance(each.source.type, ir.ShapedType)]

    @property
    def scalars(self) -> list[Load]:
        return [each for each in self.op.operands if each not in self.tensors]

    @property
    def dynamic_axes(self) -> list[str]:
        return [axis for axis in self.op.axes if self.op.static_size(axis) is None]

    def sizes(self, dynamic: list[Val]) -> dict[str, Int]:
        static = {axis: self.op.static_size(axis) or 0 for axis in self.op.axes}
        return {**static, **dict(zip(self.dynamic_axes, dynamic, strict=True))}

    def layout(self) -> ir.Attribute:
        words = len(self.dynamic_axes) + sum(map(_word_count, self.scalars))
        return iree_attributes.pipeline_layout(words, len(self.tensors), len(self.op.results))


def _word_count(scalar: Load) -> int:
    return ceil_div(ELEMENT_BITS[str(scalar.type)], 32)


def define(name: str, op: Computation, kernel: Launchable) -> None:
    """Build the executable called `name`. CUDA serialisation needs one export an executable."""
    interface = _Interface(op)
    executable = ops.create("hal.executable", regions=1, sym_name=name, sym_visibility="private")
    with ops.inside(executable.regions[0]):
        target = iree_attributes.executable_target(kernel.target)
        variant = ops.create("hal.executable.variant", regions=1, sym_name=_VARIANT, target=target)
        ops.create("hal.executable_end")
    with ops.inside(variant.regions[0]):
        _export(name, interface, kernel)
        inner = ops.create("builtin.module", regions=1)
        ops.create("hal.executable.variant_end")
    with ops.inside(inner.regions[0]):
        function = ops.create(
            "func.func",
            regions=1,
            sym_name=name,
            function_type=ir.FunctionType.get([], []),
            translation_info=iree_attributes.translation_info(kernel.threads, kernel.target),
            **kernel.attributes(),
        )
    with ops.inside(function.regions[0]):
        kernel.build(_receive(interface))
        ops.create("func.return")


def _export(name: str, interface: _Interface, kernel: Launchable) -> None:
    ordinal = ops.integer_attribute(0, "index")
    layout = interface.layout()
    export = ops.create(
        "hal.executable.export", regions=2, sym_name=name, ordinal=ordinal, layout=layout
    )
    types = ["!hal.device", *["index"] * len(interface.dynamic_axes)]
    with ops.inside(export.regions[0], *map(ops.type_named, types)) as (_, *dynamic):
        wanted = kernel.workgroups(interface.sizes(list(map(Val, dynamic))))
        # An empty result still launches one cluster, which finds nothing to do.
        grid = (maximum(wanted, kernel.cluster), 1, 1)
        ops.create("hal.return", [as_val(each, "index").raw for each in grid])


def _receive(interface: _Interface) -> Arguments:
    layout, op = interface.layout(), interface.op
    bindings, words = count(), count()

    def word() -> Val:
        ordinal = ops.integer_attribute(next(words), "index")
        return apply(
            "hal.interface.constant.load",
            type=ops.type_named("i32"),
            layout=layout,
            ordinal=ordinal,
        )

    sizes = interface.sizes([word() for _ in interface.dynamic_axes])

    def tensor(spec: TensorSpec) -> GlobalTensor:
        offset = as_val(0, "index")
        memref = apply(
            "hal.interface.binding.subspan",
            offset,
            type=ops.type_named("memref<1xi8, #hal.descriptor_type<storage_buffer>>"),
            layout=layout,
            binding=ops.integer_attribute(next(bindings), "index"),
            operandSegmentSizes=ops.segments([offset.raw], []),
        )
        return GlobalTensor(Pointer.to_memref(memref.raw, GLOBAL), spec, sizes)

    def scalar(read: Load) -> Val:
        bits = word().to("i64") | word().to("i64") << 32 if _word_count(read) == 2 else word()
        return bits.to(f"i{read.source.type.width}").bitcast(str(read.source.type))

    operands: dict[Load, GlobalTensor | Val] = {
        **{read: tensor(TensorSpec.of(str(read.type), read.index)) for read in interface.tensors},
        **{read: scalar(read) for read in interface.scalars},
    }
    return Arguments(op, sizes, operands, tuple(tensor(r.spec) for r in op.results))


#: The ops whose values are known only at run time, although their operands may be constants.
_READ_AT_RUN_TIME = ("util.global.load", "flow.tensor.constant", "hal.interface.binding.subspan")


def _is_constant(value: ir.Value) -> bool:
    """Whether a value follows from the program's constants alone."""
    pending, seen = [value], {value}
    while pending:
        op = ops.producer(pending.pop())
        if op is None or op.name in _READ_AT_RUN_TIME:
            return False
        pending += (new := set(op.operands) - seen)
        seen |= new
    return True


def dispatch(name: str, op: Computation) -> tuple[Val, ...]:
    """Call the executable `name` on the op's operands."""
    interface = _Interface(op)
    workload = [as_val(op.size(axis), "index") for axis in interface.dynamic_axes]
    words = [each.to("i32") for each in workload]
    for read in interface.scalars:
        bits = Val(read.source).bitcast(f"i{read.source.type.width}")
        words += [(bits >> 32 * word).to("i32") for word in range(_word_count(read))]
    buffers = [read.source for read in interface.tensors]
    if buffers and all(map(_is_constant, buffers)):
        # IREE would try to evaluate the dispatch while compiling, on a CPU.
        buffers[0] = tensors.barrier(buffers[0])
    groups = (
        [each.raw for each in workload],
        [*(each.raw for each in words), *buffers],
        [size for each in buffers for size in tensors.dynamic_sizes(tensors.shape_of(each))],
        [size for each in op.results for size in tensors.dynamic_sizes(op.shape(each.indexing))],
    )
    call = ops.create(
        "flow.dispatch",
        [value for group in groups for value in group],
        op.result_types(),
        entry_points=[ir.SymbolRefAttr.get([name, _VARIANT, name])],
        tied_operands=[ops.integer_attribute(-1, "index")] * len(op.results),
        operandSegmentSizes=ops.segments(*groups),
    )
    return tuple(map(Val, call.results))
