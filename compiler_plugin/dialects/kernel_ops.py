"""The ops that become kernels, for the passes that treat them alike."""

from collections.abc import Callable, Iterator

from iree.compiler import ir

from compiler_plugin.dialects import quantiser, scaled_matmul
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.dialects.matmul_reader import read_matmul
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, as_val

_READERS: dict[str, Callable[[ir.Operation], Computation]] = {
    scaled_matmul.NAME: read_matmul,
    quantiser.NAME: quantiser.Quantiser.read,
}
NAMES = tuple(_READERS)


def read(op: ir.Operation) -> Computation:
    return _READERS[op.name](op)


def walk(root: ir.Operation) -> Iterator[tuple[ir.Operation, Computation]]:
    """Each op is read only when its turn comes, so those before it may have been replaced."""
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
    """`size`, from an op's operands if it is `tensor.dim` of one of its results."""
    asked = tensors.asked_dimension(size)
    if asked and (op := ops.producer(asked[0], *NAMES)):
        work = read(op)
        return traced(work.shape(work.results[asked[0].result_number].indexing)[asked[1]])
    return size


def resolve_sizes(op: ir.Operation, work: Computation) -> None:
    """Answer `tensor.dim` of the op's results from its operands, which makes that no real use."""
    for value, result in zip(op.results, work.results, strict=True):
        for user in ops.users(value):
            if user.name == "tensor.dim":
                with ops.before(user):
                    sizes = [as_val(each, "index") for each in work.shape(result.indexing)]
                    asked = tensors.asked_dimension(Val(user.result))
                    size = sizes[asked[1] if asked else -1]
                    for number, each in enumerate(() if asked else sizes[:-1]):
                        size = Val(user.operands[1]).equals(number).select(each, size)
                ops.replace(user, [size.raw])
