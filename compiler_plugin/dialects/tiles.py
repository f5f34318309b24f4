"""The ops that let a kernel multiply whole tiles in `linalg`, though threads hold only parts.

    %a = fp8.shared_tile %pointer {row_bytes, first_byte} : tensor<64x128xf8E4M3FN>
    %c = fp8.join %registers... : tensor<64x256xf32>
    %d = linalg.matmul ins(%a, %b) outs(%c)
    %registers... = fp8.split %d

`vectorize` turns the matmul into a `vector.contract`, and `lower-contract` removes all three.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.formats import ELEMENT_BYTES
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val

SHARED_TILE, JOIN, SPLIT = "fp8.shared_tile", "fp8.join", "fp8.split"

#: The unit of swizzling, and of every wide copy.
CHUNK_BYTES = 16
#: Shared memory's 32 banks of 4 bytes.
_BANK_ROW_BYTES = 128


def swizzled(row: Int, byte: Int, row_bytes: int) -> Int:
    """Where a byte of a row lies. Eight rows' chunks of one column fall in different banks."""
    chunks = min(row_bytes, _BANK_ROW_BYTES) // CHUNK_BYTES
    twist = row // max(1, _BANK_ROW_BYTES // row_bytes) % chunks * CHUNK_BYTES
    return row * row_bytes + (byte ^ twist)


@dataclass(frozen=True)
class SharedTile:
    """A K-major tile in swizzled shared memory, or some rows and some of K of one."""

    start: Pointer
    element: str
    rows: int
    columns: int
    row_bytes: int
    first_byte: int = 0

    @staticmethod
    def whole(start: Pointer, element: str, rows: int, columns: int) -> SharedTile:
        return SharedTile(start, element, rows, columns, columns * ELEMENT_BYTES[element])

    def slice_rows(self, first: Int, count: int) -> SharedTile:
        """`first` is a multiple of 8, so that the swizzle is unchanged."""
        return replace(self, start=self.start + first * self.row_bytes, rows=count)

    def slice_k(self, first: int, count: int) -> SharedTile:
        first_byte = self.first_byte + first * ELEMENT_BYTES[self.element]
        return replace(self, columns=count, first_byte=first_byte)

    def at(self, row: Int, byte: Int) -> Pointer:
        return self.start + swizzled(row, byte + self.first_byte, self.row_bytes)

    def build(self) -> ir.Value:
        type = tensors.tensor_type([self.rows, self.columns], ops.type_named(self.element))
        layout = {"row_bytes": self.row_bytes, "first_byte": self.first_byte}
        return ops.create(SHARED_TILE, [self.start.raw], [type], **layout).result

    @staticmethod
    def read(op: ir.Operation) -> SharedTile:
        attributes = ops.attributes_of(op)
        shape = tensors.static_shape(op.result)
        if (
            "row_bytes" not in attributes
            or len(op.operands) != 1
            or len(shape) != 2
            or None in shape
        ):
            raise ops.error_at(
                op, f"{SHARED_TILE} takes a pointer and 'row_bytes', and gives a matrix"
            )
        return SharedTile(
            Pointer(Val(op.operands[0])),
            ops.element_name(op.result),
            rows=op.result.type.shape[0],
            columns=op.result.type.shape[1],
            row_bytes=attributes["row_bytes"].value,
            first_byte=attributes["first_byte"].value if "first_byte" in attributes else 0,
        )


def join(atoms: Sequence[Val], shape: Sequence[int]) -> ir.Value:
    """The tile of which a thread holds `atoms`: a vector for each accumulator, row by row."""
    type = tensors.tensor_type(shape, ops.element_of(atoms[0].type))
    return ops.create(JOIN, [each.raw for each in atoms], [type]).result


def split(tile: ir.Value, atom: ir.Type, count: int) -> tuple[Val, ...]:
    """The inverse of `join`."""
    return tuple(map(Val, ops.create(SPLIT, [tile], [atom] * count).results))
