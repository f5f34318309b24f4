"""Attention's pipeline for waves that all load: each step's tiles pass through their registers."""

from collections.abc import Callable
from dataclasses import replace

from compiler_plugin.gpu.arguments import Source
from compiler_plugin.gpu.attention.pipeline import Pipeline
from compiler_plugin.gpu.attention.tiles import Tile
from compiler_plugin.gpu.copy import copying
from compiler_plugin.gpu.copy.converter import Converter, Held
from compiler_plugin.gpu.copy.dequantiser import Dequantiser
from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir.control import when
from compiler_plugin.ir.values import Int, Val, minimum, vector_of, vector_type
from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.spec.formats import ELEMENT_BITS


class LockStep(Pipeline):
    """A thread holds its share of the next step's keys and values. The keys are reordered."""

    @property
    def consumer(self) -> Val:
        return self.thread // self.plan.target.wave_size

    def run(self, compute: Callable[[Tile], None]) -> None:
        self.tiles.for_each(compute)

    def start(self, tile: Tile) -> tuple[Held, ...]:
        # A workgroup has only one tile, so nothing is still reading an earlier one's queries.
        (queries,), staging = self.panels("queries"), self.plan.scoring.operands["m"]
        source = Source(self.arguments.tensor(self.work.queries))
        widening, growth = (
            Dequantiser(source, staging, self.plan.target),
            ELEMENT_BITS[queries.element] // 8,
        )
        for place in copying.places(queries, self.thread, self.plan.threads):
            chunk = self.query_chunk(tile, place.row + place.rows_below, place.byte // growth)
            codes = chunk.load(vector_type(4 // growth, "i32")).elements()
            words = [word for code in codes for word in widening.words(code, 8, None, None)]
            with when(place.present):
                place.within(queries).store(vector_of(words))
        return self._read(tile, 0)

    def acquire_keys(self, tile: Tile, step: Val, held: tuple[Held, ...]) -> tuple[Held, ...]:
        team = Team(self.plan.target, self.thread)
        team.synchronise()
        for converter, registers in zip(self._converters(tile, step), held, strict=True):
            converter.write(registers)
        team.synchronise()
        return self._read(tile, minimum(step + 1, tile.steps - 1))

    def _read(self, tile: Tile, step: Int) -> tuple[Held, ...]:
        return tuple(converter.read() for converter in self._converters(tile, step))

    def _converters(self, tile: Tile, step: Int) -> list[Converter]:
        """Each matrix is cut off at the tile's last key, so values past that read as zeros."""
        plan, key, converters = self.plan, tile.first_key + step * self.plan.keys, []
        sides = ("keys", self.work.keys, plan.scoring), ("values", self.work.values, plan.averaging)
        for name, data, staged in sides:
            staging, (panel,) = staged.operands["n"], self.panels(name)
            along_keys, across = staging.stored.axes
            matrix, corner = self.matrix(data, along_keys + across), self.corner(data, tile, key)
            sizes = {**matrix.sizes, along_keys: self.corner(data, tile, tile.end)[0]}
            converter = Converter(
                Source(replace(matrix, sizes=sizes)),
                Blocks(staging, panel.rows, panel.columns, plan.threads),
                plan.target,
                self.thread,
                corner=corner[::-1] if staging.is_transposed else corner,
                tile=panel,
                inside=[across],
                row_weights=() if staging.is_transposed else self.key_weights,
            )
            converters.append(converter)
        return converters

    def by_key(self, products: Fragment) -> Fragment:
        return products.relabelled(self.key_weights)

    def for_values(self, probabilities: Fragment) -> Fragment:
        return probabilities
