"""What a 2:4 sparse operand's metadata means. docs/formats.md gives the stored form."""

from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from compiler_plugin.dialects.scaled_matmul import Operand
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.values import Val
from compiler_plugin.spec.tensors import Dim

_NIBBLES = 0x11111111


def ordered(metadata: Val) -> Val:
    """Make a word of metadata valid: a nibble whose two positions do not increase gets 0 and 1.

    The sparse instructions are undefined on such nibbles, which include the zeros that are loaded
    from past a tensor's edge.
    """
    twos = 3 * _NIBBLES
    increases = ((metadata >> 2 & twos) + (metadata & twos ^ twos)) >> 2 & _NIBBLES
    default = 0b0100 * _NIBBLES
    return (metadata ^ default) & increases * 15 ^ default


def spread(first: Val, second: Val, positions: Val) -> Val:
    """Expand two stored codes to a word of four, placed by the low nibble of `ordered` metadata."""
    return first << (positions << 3 & 24) | second << (positions << 1 & 24)


def expanded(operand: Operand) -> Operand:
    """The dense form of a sparse operand, built by plain linalg. A dense operand is unchanged."""
    data, metadata = operand.data, operand.metadata
    if metadata is None:
        return operand
    rank = len(data.index)

    def compute(_: list[Val]) -> list[Val]:
        *row, k = (Val(linalg.IndexOp(loop).result) for loop in range(rank))

        def byte(read: Load, column: Val) -> Val:
            index = [coordinate.raw for coordinate in (*row, column)]
            return Val(tensor.extract(read.source, index)).bitcast("i8").to("i32")

        positions = ordered(byte(metadata, k // 8)) >> (k.to("i32") & 4)
        first, second = (byte(data, k // 4 * 2 + place) for place in range(2))
        return [(spread(first, second, positions) >> k.to("i32") % 4 * 8).to("i8")]

    *rows, pairs = tensors.shape_of(data.source)
    empty = tensors.empty([*rows, pairs * 2], ops.type_named("i8"))
    (codes,) = tensors.generic([], [(empty, ir.AffineMap.get_identity(rank))], compute)
    dense = replace(data, source=tensors.barrier(codes), index=(*data.index[:-1], Dim("k")))
    return replace(operand, data=dense, metadata=None)
