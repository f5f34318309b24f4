"""How a producer warpgroup fills the stages, and how many registers it keeps for that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from compiler_plugin.planning.blocks import Blocks
from compiler_plugin.planning.parts.mma import WARP, WARPGROUP, WarpgroupMma
from compiler_plugin.planning.parts.part import Part
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.rounding import round_up

if TYPE_CHECKING:
    from compiler_plugin.planning.plan import GemmPlan

#: The registers of a producer that computes its threads' addresses, and of one that only uses TMA.
_COPYING_REGISTERS, _LEAST_REGISTERS = 56, 24
_MOST_REGISTERS = 248


class LoaderPlan(Part, ABC):
    @property
    def fields(self) -> tuple[str, ...]:
        return ("producers", "cluster_m", "cluster_n")[: 3 if self.target.has_clusters else 1]

    @property
    @abstractmethod
    def own_registers(self) -> int:
        """The registers that a producer's thread keeps. The consumers get the rest."""

    @property
    def warps(self) -> int:
        """How many of the producers' warps follow the scheduler."""
        return self.config.producers * WARPGROUP // WARP

    @property
    def blocks(self) -> dict[str, Blocks]:
        return {}

    @property
    def tensor_maps(self) -> int:
        """The most tensor maps that the loader builds."""
        tensors = 1 + self.plan.staged.is_sparse + self.problem.weights
        return tensors * (self.config.loader == "tma")

    @property
    def consumers_fence(self) -> bool:
        """Whether `cp.async` writes some of a stage, after which its issuer cannot fence."""
        copies = self.config.loader == "copy" and len(self.plan.staged.converted) < 2
        return copies or bool(self.problem.gathered_axis)

    @property
    def multicasts(self) -> bool:
        return self.config.cluster_m * self.config.cluster_n > 1

    def broken_rules(self) -> Iterator[str]:
        if self.multicasts and self.config.loader != "tma":
            yield "multicast needs the TMA loader"
        if self.multicasts and self.problem.gathered_axis:
            yield "gathered rows cannot be multicast"
        if self.config.producers > 1 and not self.plan.staged.converted:
            yield "only an operand that is converted has use for more producers"


class CopyLoaderPlan(LoaderPlan):
    """The whole warpgroup issues `cp.async`."""

    @property
    def own_registers(self) -> int:
        return _COPYING_REGISTERS

    def broken_rules(self) -> Iterator[str]:
        yield from super().broken_rules()
        if self.plan.stage.panel_bytes > 256 * ROW_BYTES:
            yield "the copy loader takes tiles of at most 256 rows and columns together"


class TmaLoaderPlan(LoaderPlan):
    """One warp issues TMA loads, and others fetch any block scales."""

    @property
    def copy_warps(self) -> int:
        """The number of warps that fetch scales and gathered rows. One would fall behind."""
        return 2 * bool(self.plan.scales.is_fetched or self.problem.gathered_axis)

    @property
    def warps(self) -> int:
        return 1 + self.copy_warps

    @cached_property
    def own_registers(self) -> int:
        scales = self.plan.scales
        if scales.uses_registers or self.plan.staged.block_scale:
            held = scales.loader_registers(self.copy_warps * WARP)
            return max(_COPYING_REGISTERS, round_up(held + _LEAST_REGISTERS, 8))
        is_busy = scales.is_fetched or self.problem.grouping
        return 40 if is_busy and self.plan.specialised.warpgroups < 3 else _LEAST_REGISTERS

    def broken_rules(self) -> Iterator[str]:
        yield from super().broken_rules()
        config = self.config
        if self.plan.share("n") % (8 * config.cluster_m) or config.tile_m % (8 * config.cluster_n):
            yield "each workgroup of a cluster loads a multiple of 8 rows of the common operand"
        if self.own_registers > self.plan.specialised.registers_at_launch:
            yield "a stage's scales do not fit in the producer's registers"


class ConvertingLoaderPlan(LoaderPlan):
    """Teams of warps take the stages in turn, and convert them in their registers."""

    #: The registers that a consumer keeps besides its sums, and a producer besides its blocks.
    _BESIDE_SUMS, _BESIDE_BLOCKS = 40, 28
    #: ptxas was seen to need so many more in Blackwell's code, for a consumer and for a producer.
    _BESIDE_LOADS, _MORE_FOR_BLACKWELL = 16, 28
    #: The most instructions in a team's trip. Twice this many ran far slower, for no more work.
    #: The second figure is Blackwell's, where ptxas spills in a longer trip.
    _LONGEST_TURNS = 1500, 1000

    @cached_property
    def own_registers(self) -> int:
        """What the other roles can spare. A lone warpgroup does not trade with the producers."""
        pipeline, has_issuer = self.plan.specialised, self.plan.mma.has_issuer
        at_launch = pipeline.registers_at_launch
        wanted = self.plan.mma.accumulator_registers + self._BESIDE_SUMS
        if has_issuer:
            # ptxas reads all of a tile's columns of an epilogue's input ahead.
            ahead = self.config.tile_n // 2 * bool(self.problem.inputs)
            wanted += self._BESIDE_LOADS + ahead + self.plan.scheduler.registers
        lacking = max(0, round_up(wanted, 8) - at_launch)
        taken = lacking * pipeline.warpgroups * pipeline.trades_registers
        taken -= pipeline.issuers_spare_registers
        spared = at_launch - round_up(taken // self.config.producers, 8)
        return min(spared, max(at_launch, _MOST_REGISTERS))

    @cached_property
    def teams(self) -> int:
        """As many teams as registers allow, or 0 if not even one fits.

        While one team converts, the others' reads are in flight.
        """

        def fits(teams: int) -> bool:
            threads = self.warps * WARP // teams
            blocks = self.plan.blocks(self.plan.staged.converted, threads).values()
            held = sum(operand.registers + operand.temporaries for operand in blocks)
            # Scales are fetched once the blocks have been written.
            held = max(held, self.plan.scales.loader_registers(threads)) + self._BESIDE_BLOCKS
            held += self._MORE_FOR_BLACKWELL * self.plan.mma.has_issuer
            trip = sum(operand.instructions for operand in blocks)
            longest = self._LONGEST_TURNS[self.plan.mma.has_issuer]
            return (teams == 1 or trip <= longest) and held <= self.own_registers

        most = min(self.config.stages, self.warps)
        return next((teams for teams in (8, 4, 2, 1) if teams <= most and fits(teams)), 0)

    @property
    def team_threads(self) -> int:
        return self.warps * WARP // self.teams

    @cached_property
    def blocks(self) -> dict[str, Blocks]:
        return self.plan.blocks(self.plan.staged.converted, self.team_threads)

    def broken_rules(self) -> Iterator[str]:
        yield from super().broken_rules()
        config, at_launch = self.config, self.plan.specialised.registers_at_launch
        if config.producers > 2:
            yield "up to two warpgroups convert"
        if self.multicasts or config.scheduler == "dynamic":
            yield "producers that convert an operand neither multicast nor schedule dynamically"
        others = {*self.plan.staged.converted, self.problem.gathered_axis}
        if config.loader == "tma" and others >= {"m", "n"}:
            yield "both operands are converted or gathered, so TMA has nothing to load"
        if self.target.has_wgmma and config.tile_n // 2 + WarpgroupMma.BOOKKEEPING > at_launch:
            yield f"ptxas wants one wgmma to fit in the {at_launch} registers at launch"
        if not self.teams:
            yield f"a stage does not fit in the producers' {self.own_registers} registers a thread"


def loader_for(plan: GemmPlan) -> LoaderPlan:
    if plan.staged.converted:
        return ConvertingLoaderPlan(plan)
    return TmaLoaderPlan(plan) if plan.config.loader == "tma" else CopyLoaderPlan(plan)
