"""The ops that let a kernel multiply whole tiles in `linalg`, though threads hold only parts.

    %a = fp8.shared_tile %pointer {row_bytes, first_byte} : tensor<64x128xf8E4M3FN>
    %c = fp8.join %registers... : tensor<64x256xf32>
    %d = linalg.matmul ins(%a, %b) outs(%c)
    %registers... = fp8.split %d

Where the instruction applies block scales, an operand is first multiplied by them:

    %s = fp8.scale_tile %pointer {block, word_bytes} : tensor<64x128xf8E8M0FNU>
    %scaled = arith.scaling_extf %a, %s

A 2:4 sparse operand is its values in memory, and a word of metadata for each instruction:

    %a = fp8.sparse_tile %pointer, %words... {row_bytes, first_byte} : tensor<64x128xf8E4M3FN>

Sums in tensor memory are in no thread's registers, so they split into nothing:

    %c = fp8.tensor_tile %address, %accumulates, %scales {ctas} : tensor<128x256xf32>

A tile is a value: a wave's instructions take it as it was where its op stands. wgmma reads later.

`vectorize` turns the matmul into a `vector.contract`, and `lower-contract` removes all of these.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.memory import Pointer
from compiler_plugin.ir.values import Int, Val, apply
from compiler_plugin.spec.formats import CHUNK_BYTES, ELEMENT_BITS, INTEGERS

SHARED_TILE, JOIN, SPLIT = "fp8.shared_tile", "fp8.join", "fp8.split"
SCALE_TILE, SPARSE_TILE, TENSOR_TILE = "fp8.scale_tile", "fp8.sparse_tile", "fp8.tensor_tile"
EXTENSIONS = {"si8": "arith.extsi", "ui8": "arith.extui"}

#: The width of shared memory's banks together: 32 of 4 bytes, except on the chips that have 64.
_BANK_BYTES = 128


@dataclass(frozen=True)
class SharedTile:
    """A K-major tile in swizzled shared memory, or a slice of one along its rows and along K."""

    start: Pointer
    element: str
    rows: int
    columns: int
    row_bytes: int
    first_byte: int = 0
    bank_bytes: int = _BANK_BYTES
    #: Whether descriptors are built anew from `start`, which keeps none of its parts in registers.
    saves_registers: bool = False

    @staticmethod
    def whole(
        start: Pointer, element: str, rows: int, columns: int, bank_bytes: int = _BANK_BYTES
    ) -> SharedTile:
        row_bytes = columns * ELEMENT_BITS[element] // 8
        return SharedTile(start, element, rows, columns, row_bytes, bank_bytes=bank_bytes)

    @property
    def period(self) -> int:
        """The rows after which the swizzle repeats. Their chunks of one column share no bank."""
        return self.bank_bytes // CHUNK_BYTES

    def swizzle_mask(self, row: Int) -> Int:
        """The mask that the swizzle XORs into the byte offsets within a row."""
        chunks = min(self.row_bytes, self.bank_bytes) // CHUNK_BYTES
        line = row // max(1, self.bank_bytes // self.row_bytes)
        if (self.bank_bytes, self.row_bytes) == (256, 64):
            # CDNA4 reads a chunk of lines 0 and 3 together with the next one of lines 1 and 2.
            line *= 3
        return line % chunks * CHUNK_BYTES

    def slice_rows(self, first: Int, count: int) -> SharedTile:
        """Slice `count` rows. `first` is a multiple of `period`, so the swizzle is unchanged."""
        return replace(self, start=self.start + first * self.row_bytes, rows=count)

    def slice_k(self, first: int, count: int) -> SharedTile:
        first_byte = self.first_byte + first * ELEMENT_BITS[self.element] // 8
        return replace(self, columns=count, first_byte=first_byte)

    def at(self, row: Int, byte: Int) -> Pointer:
        """The swizzled address of a byte of a row."""
        offset = row * self.row_bytes + ((byte + self.first_byte) ^ self.swizzle_mask(row))
        return self.start + offset

    def build(self, name: str = SHARED_TILE, more: Sequence[Val] = ()) -> ir.Value:
        layout = {"row_bytes": self.row_bytes, "first_byte": self.first_byte}
        if self.bank_bytes != _BANK_BYTES:
            layout["bank_bytes"] = self.bank_bytes
        if self.saves_registers:
            layout["saves_registers"] = True
        return _build(self, name, [self.start.address, *more], **layout)

    @staticmethod
    def read(op: ir.Operation) -> SharedTile:
        attributes = ops.attributes_of(op)
        type = op.result.type
        is_static = isinstance(type, ir.ShapedType) and type.has_static_shape
        shape = type.shape if is_static else []
        has_pointer = len(op.operands) == 1 if op.name == SHARED_TILE else len(op.operands) > 0
        if "row_bytes" not in attributes or not has_pointer or len(shape) != 2:
            raise ops.error_at(op, f"{op.name} takes a pointer and 'row_bytes', and gives a matrix")
        return SharedTile(
            Pointer(Val(op.operands[0])),
            ops.element_name(op.result),
            rows=shape[0],
            columns=shape[1],
            row_bytes=attributes["row_bytes"].value,
            first_byte=attributes["first_byte"].value if "first_byte" in attributes else 0,
            bank_bytes=getattr(attributes.get("bank_bytes"), "value", _BANK_BYTES),
            saves_registers="saves_registers" in attributes,
        )


@dataclass(frozen=True)
class RegisterTile:
    """An operand in registers, as atoms of four words, row by row.

    wgmma has an atom for each instruction, and AMD's instructions take them as a lane's chunks.
    """

    element: str
    rows: int
    columns: int
    atoms: tuple[Val, ...]

    def slice_k(self, first: int, count: int) -> RegisterTile:
        """Slice along K, in whole atoms of a tile that has an instruction's 16 rows to each."""
        each_row = len(self.atoms) // (self.rows // 16)
        starts = (number % each_row * self.columns // each_row for number in itertools.count())
        kept = (atom for atom, k in zip(self.atoms, starts, strict=False) if 0 <= k - first < count)
        return replace(self, columns=count, atoms=tuple(kept))

    def build(self) -> ir.Value:
        return _build(self, JOIN, self.atoms)

    @staticmethod
    def read(op: ir.Operation) -> RegisterTile:
        rows, columns = op.result.type.shape
        element, atoms = ops.element_name(op.result), tuple(map(Val, op.operands))
        return RegisterTile(element, rows, columns, atoms)


def _build(
    tile: SharedTile | RegisterTile, name: str, operands: Sequence[Val], **layout: int
) -> ir.Value:
    """Build a tile's op. Integers are then extended, as only that shows their signedness."""
    is_integer = tile.element in INTEGERS
    element = ops.type_named("i8" if is_integer else tile.element)
    type = tensors.tensor_type([tile.rows, tile.columns], element)
    value = apply(name, *operands, type=type, **layout)
    return (value.cast(EXTENSIONS[tile.element], "i32") if is_integer else value).raw


@dataclass(frozen=True)
class SparseTile:
    """A 2:4 sparse left operand. Its `columns` count the zeros, and those of `values` do not."""

    values: SharedTile
    #: A word of metadata for each `Instruction.depth`, row by row, as `gpu.mma.sparse` reads them.
    metadata: tuple[Val, ...]

    @property
    def element(self) -> str:
        return self.values.element

    @property
    def rows(self) -> int:
        return self.values.rows

    @property
    def columns(self) -> int:
        return 2 * self.values.columns

    def slice_rows(self, first: int, count: int) -> SparseTile:
        start, stop = (row * len(self.metadata) // self.rows for row in (first, first + count))
        return SparseTile(self.values.slice_rows(first, count), self.metadata[start:stop])

    def slice_k(self, first: int, count: int, word_k: int) -> SparseTile:
        """Slice along K, of which each word of metadata covers `word_k`."""
        words = enumerate(self.metadata)
        kept = (word for i, word in words if first <= i * word_k % self.columns < first + count)
        return SparseTile(self.values.slice_k(first // 2, count // 2), tuple(kept))

    def build(self) -> ir.Value:
        return replace(self.values, columns=self.columns).build(SPARSE_TILE, self.metadata)

    @staticmethod
    def of(whole: SharedTile, op: ir.Operation) -> SparseTile:
        """The tile of an `fp8.sparse_tile` op, given `whole`, which is `SharedTile.read` of it."""
        words = tuple(map(Val, op.operands))[1:]
        return SparseTile(replace(whole, columns=whole.columns // 2), words)


Tile = SharedTile | RegisterTile | SparseTile


@dataclass(frozen=True)
class ScaleTile:
    """A tile's block scales in shared memory, four to a word.

    Every row's first word comes first, so that lanes which read different rows share no bank.
    """

    start: Pointer
    element: str
    block: int
    #: The stride in bytes from one of a row's words to the next.
    word_bytes: int

    def slice_rows(self, first: Int) -> ScaleTile:
        return replace(self, start=self.at(first, 0))

    def place(self, k: int) -> tuple[int, int]:
        """Which word of a row, and which byte of that word, holds the scale at `k`."""
        return divmod(k // self.block, 4)

    def at(self, row: Int, word: Int) -> Pointer:
        return self.start + (row * 4 + word * self.word_bytes)

    def apply_to(self, tile: ir.Value) -> ir.Value:
        """Build the `arith.scaling_extf` that multiplies an operand's tile by these scales."""
        type = ops.with_element(tile.type, ops.type_named(self.element))
        layout = {"block": self.block, "word_bytes": self.word_bytes}
        scales = apply(SCALE_TILE, self.start.address, type=type, **layout)
        wide = ops.with_element(tile.type, ops.type_named("f32"))
        return apply("arith.scaling_extf", Val(tile), scales, type=wide).raw

    @staticmethod
    def read(op: ir.Operation) -> ScaleTile:
        attributes = ops.attributes_of(op)
        if not {"block", "word_bytes"} <= attributes.keys() or len(op.operands) != 1:
            raise ops.error_at(op, f"{SCALE_TILE} takes a pointer, 'block' and 'word_bytes'")
        layout = attributes["block"].value, attributes["word_bytes"].value
        return ScaleTile(Pointer(Val(op.operands[0])), ops.element_name(op.result), *layout)


@dataclass(frozen=True)
class TensorTile:
    """Sums in tensor memory. They count as zeros unless `accumulates` holds."""

    address: Val
    accumulates: Val
    #: The address of the columns through which any block scales pass.
    scales: Val
    #: With 2, each workgroup of a pair has half of the sums' rows, and half of each operand's.
    ctas: int = 1

    def build(self, type: ir.Type) -> ir.Value:
        operands = self.address, self.accumulates, self.scales
        return apply(TENSOR_TILE, *operands, type=type, ctas=self.ctas).raw

    @staticmethod
    def read(op: ir.Operation) -> TensorTile:
        if len(op.operands) != 3 or "ctas" not in op.attributes:
            raise ops.error_at(op, f"{TENSOR_TILE} takes two addresses, a condition and 'ctas'")
        address, accumulates, scales = map(Val, op.operands)
        return TensorTile(address, accumulates, scales, op.attributes["ctas"].value)


def join(atoms: Sequence[Val], shape: Sequence[int]) -> ir.Value:
    """Build the tile of which a thread holds `atoms`: a vector for each accumulator, row by row."""
    type = tensors.tensor_type(shape, ops.element_of(atoms[0].type))
    return ops.create(JOIN, [atom.raw for atom in atoms], [type]).result


def split(tile: ir.Value, atom: ir.Type, count: int) -> tuple[Val, ...]:
    """Take a tile apart into a thread's `count` atoms. This is the inverse of `join`."""
    return tuple(map(Val, ops.create(SPLIT, [tile], [atom] * count).results))
