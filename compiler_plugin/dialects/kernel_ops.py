"""The ops that become kernels, for the passes that treat them alike."""

from collections.abc import Callable, Iterator

from iree.compiler import ir

from compiler_plugin.dialects import quantiser, scaled_matmul
from compiler_plugin.dialects.computation import Computation
from compiler_plugin.ir import ops

_READERS: dict[str, Callable[[ir.Operation], Computation]] = {
    scaled_matmul.NAME: scaled_matmul.ScaledMatmul.read,
    quantiser.NAME: quantiser.Quantiser.read,
}
NAMES = tuple(_READERS)


def read(op: ir.Operation) -> Computation:
    return _READERS[op.name](op)


def walk(root: ir.Operation) -> Iterator[tuple[ir.Operation, Computation]]:
    """Each op is read only when its turn comes, so those before it may have been replaced."""
    return ((op, read(op)) for op in ops.walk(root, *NAMES))
