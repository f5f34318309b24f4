"""Chooses an attention's kernels, and lays out their shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from compiler_plugin.planning.parts.mma import WARPGROUP
from compiler_plugin.planning.staging import Staged, stage
from compiler_plugin.planning.tma import (
    BARRIER_BYTES,
    ROW_BYTES,
    SWIZZLE_ALIGNMENT,
    TENSOR_MAP_BYTES,
)
from compiler_plugin.spec.attention import HEAD_SIZES, AttentionProblem
from compiler_plugin.spec.formats import ELEMENT_BITS
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction

PROBABILITY_FORMAT = "f8E4M3FN"
#: The fewest keys in a step. Scales of smaller blocks are applied to each score.
LEAST_KEYS = 64
_MOST_STAGES = 4


@dataclass(frozen=True)
class AttentionPlan:
    """One kernel. A consumer is a warpgroup for wgmma, and otherwise a wave."""

    problem: AttentionProblem
    target: Gpu
    consumers: int
    #: The rows of one consumer, the keys of one step, and the columns of values multiplied at once.
    own_rows: int
    keys: int
    strip: int
    #: Whether workgroups share a tile's keys, and a second kernel combines their results.
    splits_keys: bool = False

    @property
    def is_async(self) -> bool:
        return self.target.has_wgmma

    @property
    def takes_turns(self) -> bool:
        """Whether consumers take turns at the matmuls, so that the others do softmax meanwhile."""
        return self.is_async and self.consumers > 1

    @property
    def rows(self) -> int:
        return self.consumers * self.own_rows

    @property
    def consumer_threads(self) -> int:
        return self.instruction.accumulator.lanes

    @property
    def threads(self) -> int:
        return self.consumers * self.consumer_threads + WARPGROUP * self.is_async

    @cached_property
    def scoring(self) -> Staged:
        """How the queries and the keys are staged."""
        queries, keys, _ = self.problem.elements
        return staged(f"{queries}[m,k]", f"{keys}[n,k]", self.target)

    @cached_property
    def averaging(self) -> Staged:
        """How the probabilities and the values are staged."""
        probabilities = self.target.multiplied_as(PROBABILITY_FORMAT)
        return staged(f"{probabilities}[m,k]", f"{self.problem.elements[2]}[k,n]", self.target)

    @cached_property
    def instruction(self) -> Instruction:
        """The instruction that multiplies by the values. That for the keys has its layout."""
        lhs, rhs = (staging.element for staging in self.averaging.operands.values())
        known = self.target.instructions_for(lhs, rhs)
        return next(one for one in known if self.keys % one.k == self.own_rows % one.m == 0)

    def tile(self, name: str) -> tuple[str, int, int]:
        """A tile's element type, its rows, and its columns."""
        queries, keys = (staging.element for staging in self.scoring.operands.values())
        values, (d, e) = self.averaging.operands["n"].element, map(self.problem.head, "de")
        return {
            "queries": (queries, self.rows, d),
            "keys": (keys, self.keys, d),
            "stored_values": (values, self.keys, e),
            "values": (values, e, self.keys),
        }[name]

    def panel_columns(self, name: str) -> int:
        """The columns of a tile that are swizzled together. wgmma's swizzle spans 128 bytes."""
        *_, columns = self.tile(name)
        return math.gcd(columns, ROW_BYTES) if self.is_async else columns

    def tile_bytes(self, name: str) -> int:
        element, rows, columns = self.tile(name)
        return rows * columns * ELEMENT_BITS[element] // 8

    @cached_property
    def slots(self) -> dict[str, int]:
        """How many tiles of each kind shared memory holds."""
        if not self.is_async:
            return {"queries": 1, "keys": 1, "values": 1}
        choices = (
            {"queries": queries, "keys": stages, "stored_values": stages, "values": 2}
            for stages in range(_MOST_STAGES, 1, -1)
            for queries in (2, 1)
        )
        room = self.target.shared_bytes - 2 * SWIZZLE_ALIGNMENT
        return next(
            slots
            for slots in choices
            if sum(count * self.tile_bytes(name) for name, count in slots.items()) <= room
        )

    @cached_property
    def regions(self) -> dict[str, int]:
        """The bytes of each region of shared memory, in their order."""
        regions = {name: count * self.tile_bytes(name) for name, count in self.slots.items()}
        if self.is_async:
            regions["tensor_maps"] = 2 * TENSOR_MAP_BYTES
            regions |= {f"{name}_barriers": 2 * n * BARRIER_BYTES for name, n in self.slots.items()}
        return regions

    @property
    def fits(self) -> bool:
        return sum(self.regions.values()) <= self.target.shared_bytes

    def offset(self, region: str) -> int:
        return sum(list(self.regions.values())[: list(self.regions).index(region)])


def staged(lhs: str, rhs: str, target: Gpu) -> Staged:
    """How a matmul would stage whole tiles of operands that are written as `explain` does."""
    left, right = map(TensorSpec.parse, (lhs, rhs))
    return stage(Problem(256, 256, 256, left, right, None, None, (), (), True, 0), target)


def why_no_kernel(elements: tuple[str, str, str], heads: Sequence[int], target: Gpu) -> str | None:
    """Why the target has no attention on these FP8 formats and sizes D and E, if it has none."""
    if target.has_wgmma:
        is_known = all(target.instructions_for(one, one) for one in elements)
        return None if is_known else f"{target.name} takes attention only in E4M3FN and E5M2"
    padded = (min(size for size in HEAD_SIZES if size >= head) for head in heads)
    problem = AttentionProblem((*[None] * 5, *padded), elements, 0, False, False)
    if not _with_waves(problem, target.without_tensor_memory).fits:
        return f"heads this large do not fit in {target.name}'s shared memory once they are widened"
    return None


def plans(problem: AttentionProblem, target: Gpu, batch_invariant: bool) -> list[AttentionPlan]:
    """The kernels to build. Of two, the first is for rows that fit in one of its tiles."""
    target = target.without_tensor_memory
    many = _with_wgmma(problem, target) if target.has_wgmma else _with_waves(problem, target)
    few = replace(many, splits_keys=True, consumers=1 if target.has_wgmma else many.consumers)
    if batch_invariant or (problem.rows or 0) > few.rows:
        return [many]
    return [few] if problem.rows else [few, many]


def _keys(problem: AttentionProblem, most: int) -> int:
    """The longest step, up to `most` keys, in which no block scale changes."""
    return math.gcd(most, problem.scale_block)


def _with_wgmma(problem: AttentionProblem, target: Gpu) -> AttentionPlan:
    is_wide = max(map(problem.head, "de")) > 128
    # Loaded values take registers beside the scores, so a step then has half as many keys.
    keys = _keys(problem, 256 >> (is_wide + problem.loads_by_key))
    return AttentionPlan(problem, target, 2, 64, keys, min(problem.head("e"), 128))


def _with_waves(problem: AttentionProblem, target: Gpu) -> AttentionPlan:
    is_wide = max(map(problem.head, "de")) > 128
    rows = 32 if target.wave_size == 64 and not is_wide else 16
    plan = AttentionPlan(problem, target, 4, rows, _keys(problem, 128), 32)
    takes_long_steps = plan.instruction.k == 128 and not is_wide
    plan = plan if takes_long_steps else replace(plan, keys=LEAST_KEYS)
    return plan if plan.fits else replace(plan, consumers=2)
