"""Wraps a kernel in a `hal.executable`, and calls it with `flow.dispatch`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, starmap

from iree.compiler import ir

from compiler_plugin.dialects import indexed
from compiler_plugin.dialects.computation import Computation, Result
from compiler_plugin.gpu.arguments import Arguments, GlobalTensor
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.ir import dispatching, ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.memory import GLOBAL, Pointer
from compiler_plugin.ir.values import Int, Val, as_val, maximum
from compiler_plugin.kernels.kernel import Kernel
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import ELEMENT_BITS
from compiler_plugin.targets import iree_attributes

_VARIANT = "variant"


@dataclass(frozen=True)
class _Interface:
    """The order of a kernel's arguments.

    IREE passes buffers (operands, any workspace, results), and then 32-bit constants.
    """

    #: The ops that the kernel computes. If there are several, only their static sizes differ.
    works: Sequence[Computation]
    kernel: Kernel

    def results(self, work: Computation) -> tuple[Result, ...]:
        """Those of an op's results that this kernel writes."""
        return () if self.kernel.workspace_access == "write" else work.results

    @property
    def _operands(self) -> list[Load]:
        return list(dict.fromkeys(read for work in self.works for read in work.operands))

    @property
    def tensors(self) -> list[Load]:
        return [read for read in self._operands if isinstance(read.source.type, ir.ShapedType)]

    @property
    def scalars(self) -> list[Load]:
        return [read for read in self._operands if read not in self.tensors]

    @property
    def dynamic_axes(self) -> list[str]:
        return [axis for axis in self.works[0].axes if self.works[0].static_size(axis) is None]

    def sizes(self, dynamic: list[Val], number: int = 0) -> dict[str, Int]:
        """The sizes of the `number`-th op."""
        work = self.works[number]
        static = {axis: work.static_size(axis) or 0 for axis in work.axes}
        return {**static, **dict(zip(self.dynamic_axes, dynamic, strict=True))}

    def grid(self, dynamic: list[Val]) -> tuple[Int, Int, Int]:
        """The workgroups. An empty result still launches one cluster, which finds nothing to do."""
        return maximum(self.kernel.workgroups(self.sizes(dynamic)), self.kernel.cluster), 1, 1

    def layout(self) -> ir.Attribute:
        words = len(self.dynamic_axes) + sum(map(_word_count, self.scalars))
        read = len(self.tensors) + (self.kernel.workspace_access == "read")
        results = sum(len(self.results(work)) for work in self.works)
        written = results + (self.kernel.workspace_access in ("write", "update"))
        return iree_attributes.pipeline_layout(words, read, written)


def _word_count(scalar: Load) -> int:
    return ceil_div(ELEMENT_BITS[str(scalar.type)], 32)


def define(name: str, works: Sequence[Computation], kernel: Kernel) -> None:
    """Build the executable called `name`. CUDA serialisation needs one export an executable."""
    interface = _Interface(works, kernel)
    executable = ops.create("hal.executable", regions=1, sym_name=name, sym_visibility="private")
    with ops.inside(executable.regions[0]):
        target = iree_attributes.executable_target(kernel.target)
        variant = ops.create("hal.executable.variant", regions=1, sym_name=_VARIANT, target=target)
        ops.create("hal.executable_end")
    with ops.inside(variant.regions[0]):
        dispatching.export(name, interface.layout(), len(interface.dynamic_axes), interface.grid)
        inner = ops.create("builtin.module", regions=1)
        ops.create("hal.executable.variant_end")
    info = iree_attributes.translation_info(kernel.threads, kernel.target)
    function = dispatching.function(inner, name, translation_info=info, **kernel.attributes())
    with ops.inside(function.regions[0]):
        if kernel.target.overlaps_launches and not kernel.waits_late:
            nvidia.wait_for_last_kernel()
            nvidia.let_next_kernel_start()
        kernel.build_all(_receive(interface))
        ops.create("func.return")
    if kernel.target.overlaps_launches:
        # The last kernel may still be writing the inputs, and a load of memory that is taken for
        # constant may move above the wait. For the same reason, the buffers' pointers are opaque.
        for load in ops.walk(function, "llvm.load"):
            if "invariant" in load.attributes:
                del load.attributes["invariant"]


def _receive(interface: _Interface) -> list[Arguments]:
    layout, bindings, words = interface.layout(), count(), count()

    def word() -> Val:
        return dispatching.constant(layout, next(words))

    dynamic = [word() for _ in interface.dynamic_axes]

    def buffer() -> Pointer:
        memref = dispatching.binding(layout, next(bindings), "i8", [1], as_val(0, "index"))
        start = Pointer.to_memref(memref.raw, GLOBAL)
        return nvidia.opaque(start) if interface.kernel.target.overlaps_launches else start

    def scalar(read: Load) -> Val:
        bits = word().to("i64") | word().to("i64") << 32 if _word_count(read) == 2 else word()
        return bits.to(f"i{read.source.type.width}").bitcast(str(read.source.type))

    starts = {read: buffer() for read in interface.tensors}
    scalars = {read: scalar(read) for read in interface.scalars}
    workspace = buffer() if interface.kernel.workspace_access else None

    def arguments(number: int, work: Computation) -> Arguments:
        sizes = interface.sizes(dynamic, number)

        def tensor(read: Load) -> GlobalTensor:
            spec = indexed.spec(read)
            rows = tensor(work.operands[-1]) if spec.is_gathered else None
            return GlobalTensor(starts[read], spec, sizes, rows=rows)

        operands = {
            read: tensor(read) if read in starts else scalars[read] for read in work.operands
        }
        results = (GlobalTensor(buffer(), result.spec, sizes) for result in interface.results(work))
        return Arguments(work, sizes, operands, tuple(results), workspace)

    return list(starmap(arguments, enumerate(interface.works)))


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


def dispatch(
    name: str, works: Sequence[Computation], kernel: Kernel, previous: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    """Call the executable `name` on the ops' operands, and on any workspace in `previous`."""
    interface = _Interface(works, kernel)
    workload = [as_val(works[0].size(axis), "index") for axis in interface.dynamic_axes]
    words = [size.to("i32") for size in workload]
    for read in interface.scalars:
        bits = Val(read.source).bitcast(f"i{read.source.type.width}")
        words += [(bits >> 32 * word).to("i32") for word in range(_word_count(read))]
    buffers = [read.source for read in interface.tensors]
    if buffers and all(map(_is_constant, buffers)):
        # IREE would try to evaluate the dispatch while compiling, on a CPU.
        buffers[0] = tensors.barrier(buffers[0])
    inputs = [(buffer, tensors.shape_of(buffer)) for buffer in buffers]
    results = [
        (type, work.shape(result.indexing))
        for work in works
        for type, result in zip(work.result_types(), interface.results(work), strict=False)
    ]
    if kernel.workspace_access:
        shape = [kernel.workspace_words(interface.sizes(workload))]
        if kernel.workspace_access == "write":
            results = [(tensors.tensor_type(shape, ops.type_named("i32")), shape)]
        else:
            inputs += [(workspace, shape) for workspace in previous]
    return dispatching.dispatch([name, _VARIANT, name], workload, words, inputs, results)
