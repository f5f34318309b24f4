"""Attention's pipeline for wgmma. One of a producer's warps loads, and three transpose values.

wgmma takes 8-bit operands only if they are K-major, and values are stored by key.
"""

from collections.abc import Callable

from iree.compiler.dialects import gpu, nvvm

from compiler_plugin.dialects.tiles import SharedTile
from compiler_plugin.gpu import permuting
from compiler_plugin.gpu.attention.pipeline import Pipeline
from compiler_plugin.gpu.attention.tiles import Tile, Tiles
from compiler_plugin.gpu.copy.tensor_maps import Box, MapTable
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.pipeline.ring import Ring
from compiler_plugin.ir.control import branch, keep_rolled, loop, rarely, when
from compiler_plugin.ir.values import Val, as_val
from compiler_plugin.planning.parts.mma import WARP, WARPGROUP
from compiler_plugin.spec.formats import CHUNK_BYTES

_TRANSPOSERS = 3
#: The registers of a producer's thread and of a consumer's, where there are two consumers.
_REGISTERS = 40, 232
#: Named barriers: the one at which the tensor maps are given up, and each consumer's for its turn.
_FINISHED, _TURNS = 1, 2
#: A transposed tile has the even ones of 16 features first, so that its stores share no bank.
_FEATURE_WEIGHTS = (2, 4, 8, 1)


class Specialised(Pipeline):
    """The pipeline with a producer, which permutes the values' keys as it transposes them."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles)
        plan, self.lane = self.plan, self.thread % WARP
        self.warp, consumers = nvidia.uniform(self.thread // WARP), 4 * plan.consumers
        arrivals = {
            "queries": (_TRANSPOSERS * WARP, consumers),
            "keys": (1, consumers),
            "stored_values": (1, _TRANSPOSERS),
            "values": (_TRANSPOSERS, consumers),
        }
        self.rings = {
            name: Ring(self.region(f"{name}_barriers"), plan.slots[name], *counts)
            for name, counts in arrivals.items()
        }
        self.loaded = {"keys": self.work.keys, "stored_values": self.work.values}
        boxes = [
            Box(self.matrix(data, "nk"), plan.keys, plan.panel_columns(name))
            for name, data in self.loaded.items()
        ]
        self.maps = MapTable.allocate("load", boxes, self.region("tensor_maps"), self.thread)

    @property
    def consumer(self) -> Val:
        return self.warp // 4 - 1

    @property
    def _finishing_threads(self) -> int:
        return self.plan.consumers * WARPGROUP + WARP

    def run(self, compute: Callable[[Tile], None]) -> None:
        with when(self.thread.equals(0)):
            for ring in self.rings.values():
                ring.initialise()
            nvvm.fence_mbarrier_init()
        gpu.barrier()

        def produce() -> None:
            self._trade_registers(0, "decrease")
            branch(self.warp.equals(0), self._load, lambda: self.tiles.for_each(self._transpose))

        def consume() -> None:
            self._trade_registers(1, "increase")
            if self.plan.takes_turns:
                with when(self.consumer.equals(self.plan.consumers - 1)):
                    self.end_turn()
            self.tiles.for_each(compute)
            if self.plan.takes_turns:
                with when(self.consumer.equals(0)):
                    self.begin_turn()
            nvidia.arrive_threads(_FINISHED, self._finishing_threads)

        branch(self.warp < 4, produce, consume)

    def _trade_registers(self, role: int, action: str) -> None:
        if self.plan.consumers > 1:
            nvvm.setmaxregister(_REGISTERS[role], nvvm.SetMaxRegisterAction[action])

    def _load(self) -> None:
        self.maps.build()
        maps = self.maps.maps()

        def load(tile: Tile) -> None:
            with loop(0, tile.steps) as step:
                position, key = (
                    tile.position + step.index,
                    tile.first_key + step.index * self.plan.keys,
                )
                for map, (name, data) in zip(maps, self.loaded.items(), strict=True):
                    full, (row, column) = (
                        self.rings[name].full(position),
                        self.corner(data, tile, key),
                    )
                    self.rings[name].wait_until_free(position)
                    with when(nvidia.elect_one()):
                        full.arrive_expecting(self.plan.tile_bytes(name))
                        for number, panel in enumerate(self.panels(name, position)):
                            map.load(panel.start, row, column + number * panel.columns, full)

        self.tiles.for_each(load)
        self.maps.unlock(after=lambda: nvidia.sync_threads(_FINISHED, self._finishing_threads))

    def _copy_queries(self, tile: Tile) -> None:
        ring = self.rings["queries"]
        ring.wait_until_free(tile.ordinal)
        for number, panel in enumerate(self.panels("queries", tile.ordinal)):
            each_row = panel.row_bytes // CHUNK_BYTES
            with loop(self.thread - WARP, panel.rows * each_row, _TRANSPOSERS * WARP) as chunk:
                keep_rolled()
                row, byte = chunk.index // each_row, chunk.index % each_row * CHUNK_BYTES
                source = self.query_chunk(tile, row, byte + number * panel.columns)
                nvidia.copy_async(panel.at(row, byte), source, CHUNK_BYTES, None)
        ring.full(tile.ordinal).arrive_after_copies()

    def _transpose(self, tile: Tile) -> None:
        """The transposing warps copy a tile's queries, and then take 16 keys at a time in turn."""
        stored, turned, keys = self.rings["stored_values"], self.rings["values"], self.plan.keys
        with when(tile.steps > 0):
            self._copy_queries(tile)
        with loop(0, tile.steps) as step:
            position, left = (
                tile.position + step.index,
                tile.end - tile.first_key - step.index * keys,
            )
            sources, (target, *_) = (self.panels(n, position) for n in ("stored_values", "values"))
            stored.wait_until_full(position)
            turned.wait_until_free(position)
            with loop((self.warp - 1) * 16, keys, _TRANSPOSERS * 16) as group:
                keep_rolled()
                panel = target.slice_rows(group.index // target.columns * target.rows, target.rows)
                for number, source in enumerate(sources):
                    rows = panel.slice_rows(number * source.columns, source.columns)
                    self._transpose_keys(source, rows, group.index, left)
            nvidia.fence_shared_for_async()
            nvidia.sync_warp()
            stored.release(position, self.lane)
            with when(self.lane.equals(0)):
                turned.full(position).arrive()

    def _transpose_keys(self, source: SharedTile, target: SharedTile, key: Val, end: Val) -> None:
        """Transpose 16 keys of a panel, with zeros from the key `end` on.

        `ldmatrix` transposes pairs of features, and a permutation then parts each pair.
        """
        lane, chip, features = self.lane, self.plan.target, range(0, source.columns, 32)
        rows = source.slice_rows(key, 16)
        starts = (rows.at(lane % 16, lane // 16 * CHUNK_BYTES + first) for first in features)
        loaded = tuple(tuple(nvidia.load_matrices(at, 4, transposed=True)) for at in starts)

        def masked() -> tuple[tuple[Val, ...], ...]:
            own = (key + lane % 4 * 2 + half for half in (0, 8))
            masks = [(k < end).select(0xFFFF, 0) | (k + 1 < end).select(0xFFFF0000, 0) for k in own]
            return tuple(
                tuple(word & masks[i % 2] for i, word in enumerate(four)) for four in loaded
            )

        parities = [permuting.selector(chip, *range(first, 8, 2)) for first in (0, 1)]
        start = target.at(lane, key % target.columns)
        for first, four in zip(features, rarely(key + 16 > end, masked, loaded), strict=True):
            words = [
                permuting.permute(chip, four[i], four[i + 1], p) for i in (0, 2) for p in parities
            ]
            nvidia.store_matrices(start + first * target.row_bytes, words)

    def start(self, tile: Tile) -> None:
        self.rings["queries"].wait_until_full(tile.ordinal)
        nvidia.fence_shared_for_async()

    def acquire_keys(self, tile: Tile, step: Val, held: None) -> None:
        self.rings["keys"].wait_until_full(tile.position + step)

    def acquire_values(self, position: Val) -> None:
        self.rings["values"].wait_until_full(position)

    def release(self, name: str, position: Val) -> None:
        self.rings[name].release(position, self.lane)

    def begin_turn(self) -> None:
        if self.plan.takes_turns:
            nvidia.sync_threads(self.consumer + _TURNS, 2 * WARPGROUP)

    def end_turn(self) -> None:
        if self.plan.takes_turns:
            following = as_val(self.consumer + 1) % self.plan.consumers
            nvidia.arrive_threads(following + _TURNS, 2 * WARPGROUP)

    def by_key(self, products: Fragment) -> Fragment:
        return products

    def for_values(self, probabilities: Fragment) -> Fragment:
        return probabilities.relabelled(self.key_weights)

    def by_feature(self, averages: Fragment) -> Fragment:
        return averages.relabelled(_FEATURE_WEIGHTS)
