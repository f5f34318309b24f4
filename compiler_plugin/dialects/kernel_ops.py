"""The ops that become kernels, for the passes that treat them alike."""

from collections.abc import Callable, Iterator

from iree.compiler import ir

from compiler_plugin.dialects import attention, quantiser, scaled_matmul
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, as_val

_READERS: dict[str, Callable[[ir.Operation], Computation]] = {
    scaled_matmul.NAME: read_matmul,
    quantiser.NAME: quantiser.Quantiser.read,
    attention.NAME: attention.Attention.read,
}
NAMES = tuple(_READERS)


def read(op: ir.Operation) -> Computation:
    return _READERS[op.name](op)


def walk(root: ir.Operation) -> Iterator[tuple[ir.Operation, Computation]]:
    """Each op under `root` that becomes a kernel, with its `Computation`.

    An op is read only when its turn comes, so the caller may replace those before it.
    """
    return ((op, read(op)) for op in ops.walk(root, *NAMES))


def rebuild(op: ir.Operation, work: Computation) -> None:
    """Replace an op with a changed one, which keeps the `fp8.` attributes that passes attached."""
    with ops.before(op):
        built = work.build()
    for name, attribute in ops.attributes_of(op).items():
        if name.startswith("fp8."):
            built.attributes[name] = attribute
    ops.replace(op, built.results)


def traced(size: Int) -> Int:
    """Trace a `tensor.dim` of a kernel op's result to its operands. Other sizes are unchanged."""
    asked = tensors.asked_dimension(size)
    if asked and (op := ops.producer(asked[0], *NAMES)):
        work = read(op)
        return traced(work.shape(work.results[asked[0].result_number].indexing)[asked[1]])
    return size


def resolve_sizes(op: ir.Operation, work: Computation) -> None:
    """Replace each `tensor.dim` of the op's results by a size that comes from its operands.

    Such a `tensor.dim` then no longer counts as a use of the result.
    """
    for value, result in zip(op.results, work.results, strict=True):
        for user in ops.users(value):
            if user.name == "tensor.dim":
                with ops.before(user):
                    sizes = [as_val(extent, "index") for extent in work.shape(result.indexing)]
                    asked = tensors.asked_dimension(Val(user.result))
                    size = sizes[asked[1] if asked else -1]
                    for number, extent in enumerate(() if asked else sizes[:-1]):
                        size = Val(user.operands[1]).equals(number).select(extent, size)
                ops.replace(user, [size.raw])
