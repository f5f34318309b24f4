"""A tile-sized `vector.contract`, read back into the kernel's terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from iree.compiler import ir

from compiler_plugin.dialects import indexed, tiles
from compiler_plugin.dialects.tiles import (
    RegisterTile,
    ScaleTile,
    SharedTile,
    SparseTile,
    TensorTile,
    Tile,
)
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, constant
from compiler_plugin.targets.instructions import BlockScale, Instruction

#: The ops that may stand between a tile and its contraction.
READS = ("arith.extf", "arith.scaling_extf", *tiles.EXTENSIONS.values(), "vector.transfer_read")

Dense = TypeVar("Dense", SharedTile, RegisterTile)


@dataclass(frozen=True)
class TileContraction:
    """`accumulators + a @ b.T`, where the operands are in shared memory or in registers."""

    a: Tile
    b: Tile
    #: The ops that give `a` and `b`, and those that give their block scales.
    tile_ops: tuple[ir.Operation, ir.Operation]
    scale_ops: tuple[ir.Operation | None, ir.Operation | None]
    #: The sums to add to, as a vector for each atom, row by row. `None` stands for zeros.
    accumulators: tuple[Val, ...] | None
    #: The `fp8.split` whose results the lowering must supply.
    split: ir.Operation
    #: The sums, if they are in tensor memory.
    tensor_tile: TensorTile | None = None

    @property
    def scales(self) -> list[ScaleTile | None]:
        """The block scales by which the instruction is to multiply `a` and `b`."""
        return [op and ScaleTile.read(op) for op in self.scale_ops]

    @property
    def block_scale(self) -> BlockScale | None:
        return next(
            (BlockScale(scale.element, scale.block) for scale in self.scales if scale), None
        )

    @property
    def atom_type(self) -> ir.Type:
        return self.split.results[0].type

    @property
    def in_memory(self) -> tuple[SharedTile, SharedTile]:
        """Both operands, for an instruction that reads them from shared memory itself."""
        a, b = self.dense
        if not isinstance(a, SharedTile):
            raise ops.error_at(self.split, "this instruction takes no operand from registers")
        return a, b

    @property
    def dense(self) -> tuple[SharedTile | RegisterTile, SharedTile]:
        """Both operands, for a lowering that loads the right one's registers itself."""
        if isinstance(self.a, SparseTile) or not isinstance(self.b, SharedTile):
            raise ops.error_at(self.split, "this instruction takes no right operand from registers")
        return self.a, self.b

    def initial_atoms(self) -> list[Val]:
        return list(self.accumulators or [constant(0, self.atom_type)] * len(self.split.results))

    def fits(self, instruction: Instruction) -> bool:
        if self.tensor_tile or instruction.family == "tcgen05":
            return self._fits_tensor_memory(instruction)
        layout = instruction.accumulator
        count = self.a.rows // instruction.m * (self.a.columns // instruction.depth)
        if isinstance(self.a, SparseTile) and len(self.a.metadata) != count:
            return False
        return (
            self.atom_type.shape == [len(layout.registers)]
            and self.a.rows % instruction.m == 0
            and self.b.rows % layout.shape[1] == 0
            and self.a.columns % instruction.depth == 0
            and len(self.split.results) * layout.shape[0] * layout.shape[1]
            == self.a.rows * self.b.rows
        )

    def _fits_tensor_memory(self, instruction: Instruction) -> bool:
        if not (self.tensor_tile and instruction.family == "tcgen05") or self.split.results:
            return False
        ctas = self.tensor_tile.ctas
        return (
            self.a.rows == instruction.m * ctas
            and self.b.rows in range(16 * ctas, instruction.n + 1, 16 * ctas)
            and self.a.columns % instruction.k == 0
        )

    @staticmethod
    def read(op: ir.Operation) -> TileContraction:
        maps = [attribute.value for attribute in op.attributes["indexing_maps"]]
        if maps != indexed.tile_maps():
            raise ops.error_at(op, "a tile contraction must be (m, k) x (n, k) -> (m, n)")
        lhs, rhs, initial = map(_origin, op.operands)
        dense = tiles.SHARED_TILE, tiles.JOIN
        if not (lhs and rhs and lhs.name in (*dense, tiles.SPARSE_TILE) and rhs.name in dense):
            raise ops.error_at(
                op, f"a tile contraction's operands must come from {tiles.SHARED_TILE}"
            )

        in_place = (
            TensorTile.read(initial) if initial and initial.name == tiles.TENSOR_TILE else None
        )
        if initial and initial.name == tiles.JOIN:
            accumulators = tuple(map(Val, initial.operands))
        elif in_place or _is_zero(initial):
            accumulators = None
        else:
            raise ops.error_at(op, f"a tile contraction must start from zeros or from {tiles.JOIN}")

        written = [
            user.result for user in ops.users(op.result) if user.name == "vector.transfer_write"
        ]
        users = [user for value in written or [op.result] for user in ops.users(value)]
        if [user.name for user in users] != [tiles.SPLIT]:
            raise ops.error_at(op, f"a tile contraction's result must go to one {tiles.SPLIT}")
        a, b = _tile(lhs, op.operands[0]), _tile(rhs, op.operands[1])
        scale_ops = _scale_op(op.operands[0]), _scale_op(op.operands[1])
        contraction = TileContraction(a, b, (lhs, rhs), scale_ops, accumulators, users[0], in_place)
        left, right = contraction.scales
        if left and right and (left.element, left.block) != (right.element, right.block):
            raise ops.error_at(op, "a tile contraction's scales must have one type and one block")
        return contraction


def _tile(origin: ir.Operation, value: ir.Value) -> Tile:
    if origin.name == tiles.JOIN:
        return _signed(RegisterTile.read(origin), value)
    tile = _signed(SharedTile.read(origin), value)
    return SparseTile.of(tile, origin) if origin.name == tiles.SPARSE_TILE else tile


def _steps(value: ir.Value) -> Iterator[ir.Operation]:
    """The ops between a tile and `value`, such as extensions, which the instruction does itself."""
    while op := ops.producer(value, *READS):
        yield op
        value = op.operands[0]


def _origin(value: ir.Value) -> ir.Operation | None:
    """The op that gives the tile from which `value` is read."""
    return ops.producer([value, *(op.operands[0] for op in _steps(value))][-1])


def _scale_op(value: ir.Value) -> ir.Operation | None:
    for op in _steps(value):
        if op.name == "arith.scaling_extf":
            source = _origin(op.operands[1])
            if source is None or source.name != tiles.SCALE_TILE:
                raise ops.error_at(op, f"a tile's scales must come from {tiles.SCALE_TILE}")
            return source
    return None


def _signed(tile: Dense, value: ir.Value) -> Dense:
    """The tile with its integers' signedness. Bytes are signed unless they were zero-extended."""
    is_unsigned = any(op.name == tiles.EXTENSIONS["ui8"] for op in _steps(value))
    return replace(tile, element="ui8" if is_unsigned else "si8") if tile.element == "i8" else tile


def _is_zero(op: ir.Operation | None) -> bool:
    dense = op.attributes["value"] if op and op.name == "arith.constant" else None
    return bool(dense is not None and dense.is_splat and dense.get_splat_value().value == 0)
