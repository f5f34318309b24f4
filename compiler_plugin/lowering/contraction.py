"""A tile-sized `vector.contract`, read back into the kernel's terms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import indexed, tiles
from compiler_plugin.dialects.tiles import LeftTile, RegisterTile, ScaleTile, SharedTile, SparseTile
from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val, constant
from compiler_plugin.targets.instructions import BlockScale, Instruction

#: The ops that may stand between a tile and its contraction.
READS = ("arith.extf", "arith.scaling_extf", *tiles.EXTENSIONS.values(), "vector.transfer_read")


@dataclass(frozen=True)
class TileContraction:
    """`accumulators + a @ b.T`, where the operands are in shared memory, or `a` in registers."""

    a: LeftTile
    b: SharedTile
    #: The sums to add to, as a vector for each atom, row by row. `None` stands for zeros.
    accumulators: tuple[Val, ...] | None
    #: The `fp8.split` whose results the lowering must supply.
    split: ir.Operation
    #: The block scales by which the instruction is to multiply `a` and `b`.
    scales: tuple[ScaleTile | None, ScaleTile | None] = (None, None)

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
        """Both operands, for a lowering that loads its own registers."""
        if not isinstance(self.a, SharedTile):
            raise ops.error_at(self.split, "only wgmma takes an operand from registers")
        return self.a, self.b

    def initial_atoms(self) -> list[Val]:
        return list(self.accumulators or [constant(0, self.atom_type)] * len(self.split.results))

    def fits(self, instruction: Instruction) -> bool:
        layout = instruction.accumulator
        count = self.a.rows // instruction.m * (self.a.columns // instruction.k)
        if isinstance(self.a, SparseTile) and len(self.a.metadata) != count:
            return False
        return (
            self.atom_type.shape == [len(layout.registers)]
            and self.a.rows % instruction.m == 0
            and self.b.rows % layout.shape[1] == 0
            and self.a.columns % instruction.k == 0
            and len(self.split.results) * layout.shape[0] * layout.shape[1]
            == self.a.rows * self.b.rows
        )

    @staticmethod
    def read(op: ir.Operation) -> TileContraction:
        maps = [attribute.value for attribute in op.attributes["indexing_maps"]]
        if maps != indexed.tile_maps():
            raise ops.error_at(op, "a tile contraction must be (m, k) x (n, k) -> (m, n)")
        lhs, rhs, initial = map(_origin, op.operands)
        lefts = tiles.SHARED_TILE, tiles.SPARSE_TILE, tiles.JOIN
        if not (lhs and rhs and lhs.name in lefts and rhs.name == tiles.SHARED_TILE):
            raise ops.error_at(
                op, f"a tile contraction's operands must come from {tiles.SHARED_TILE}"
            )

        if initial and initial.name == tiles.JOIN:
            accumulators = tuple(map(Val, initial.operands))
        elif initial and initial.name == "arith.constant" and _is_zero(initial.attributes["value"]):
            accumulators = None
        else:
            raise ops.error_at(op, f"a tile contraction must start from zeros or from {tiles.JOIN}")

        written = [
            user.result for user in ops.users(op.result) if user.name == "vector.transfer_write"
        ]
        users = [user for value in written or [op.result] for user in ops.users(value)]
        if [user.name for user in users] != [tiles.SPLIT]:
            raise ops.error_at(op, f"a tile contraction's result must go to one {tiles.SPLIT}")
        a, b = _left(lhs, op.operands[0]), _signed(SharedTile.read(rhs), op.operands[1])
        left, right = map(_scales, list(op.operands)[:2])
        if left and right and (left.element, left.block) != (right.element, right.block):
            raise ops.error_at(op, "a tile contraction's scales must have one type and one block")
        return TileContraction(a, b, accumulators, users[0], (left, right))


def _left(origin: ir.Operation, value: ir.Value) -> LeftTile:
    if origin.name == tiles.JOIN:
        return RegisterTile.read(origin)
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


def _scales(value: ir.Value) -> ScaleTile | None:
    for op in _steps(value):
        if op.name == "arith.scaling_extf":
            source = _origin(op.operands[1])
            if source is None or source.name != tiles.SCALE_TILE:
                raise ops.error_at(op, f"a tile's scales must come from {tiles.SCALE_TILE}")
            return ScaleTile.read(source)
    return None


def _signed(tile: SharedTile, value: ir.Value) -> SharedTile:
    """The tile with its integers' signedness. Bytes are signed unless they were zero-extended."""
    is_unsigned = any(op.name == tiles.EXTENSIONS["ui8"] for op in _steps(value))
    return replace(tile, element="ui8" if is_unsigned else "si8") if tile.element == "i8" else tile


def _is_zero(dense: ir.Attribute) -> bool:
    return bool(dense.is_splat and dense.get_splat_value().value == 0)
