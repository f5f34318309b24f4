"""Picks the kernels for a problem: one for static sizes, and a few for a dynamic M."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, product

import numpy as np

from compiler_plugin.abi import MAX_BINDINGS
from compiler_plugin.errors import CompileError
from compiler_plugin.options import Options
from compiler_plugin.parallel import in_parallel
from compiler_plugin.planning.blackwell import BlackwellPlanner
from compiler_plugin.planning.config import KernelConfig, Variant
from compiler_plugin.planning.hopper import HopperPlanner
from compiler_plugin.planning.parts.part import Requirement
from compiler_plugin.planning.planner import Planner
from compiler_plugin.planning.waves import WavePlanner
from compiler_plugin.spec.problems import Problem
from compiler_plugin.spec.tensors import block_along
from compiler_plugin.targets import Gpu

#: The size that the cost model assumes for a dynamic N or K.
TYPICAL_SIZE = 4096
#: The number of groups that the cost model assumes for a dynamic G.
_TYPICAL_GROUPS = 8
#: The sizes that groups are taken to have, as shares of their mean.
_UNEVENNESS = (0.7, 1.0, 1.3)
#: The values of a dynamic M at which kernels are compared. Each stands for those up to it.
_SAMPLED_ROWS = (
    *(8, 16, 24, 32, 48, 64, 96),
    *range(128, 512, 64),
    *range(512, 4096, 128),
    *range(4096, 8193, 512),
)
#: The values of M at which a choice is judged, where it must hold for every value of a dynamic M.
TYPICAL_ROWS = (16, 256, 4096)
#: The time to launch a quantiser, and for its first loads to arrive.
_QUANTISER_MICROSECONDS = 3.0
#: The cost models overstate a long epilogue, so merged kernels measure better than predicted.
_MERGING_MARGIN = 1.08
_LARGEST_SIZE = 2**31 - 1
#: Kernels are added for a dynamic M until none is predicted to lose more than this at any M.
_TOLERATED_LOSS = 1.03


# Several passes in a row ask about one problem, and a planner keeps the plans that it has made.
@lru_cache(maxsize=8)
def planner_for(problem: Problem, target: Gpu) -> Planner:
    if target.has_tensor_memory and BlackwellPlanner.suits(problem, target):
        return BlackwellPlanner(problem, target)
    if target.has_wgmma:
        return HopperPlanner(problem, target)
    return WavePlanner(problem, target.without_tensor_memory)


def run_time_requirements(planner: Planner, config: KernelConfig) -> list[Requirement]:
    return [r for r in planner.requirements(config) if getattr(planner.problem, r.axis) is None]


def why_illegal(
    planner: Planner, config: KernelConfig, batch_invariant: bool = False
) -> str | None:
    """Why `config` cannot be used for the planner's problem, if it cannot."""
    if batch_invariant and (config.split_k > 1 or config.scheduler == "streamk"):
        return "splitting K makes a row's result depend on M, which batch_invariant forbids"
    if planner.problem.weights > 1 and (config.swap or config.groups_n > 1):
        return "a thread must hold both sums of a pair, so each group takes whole rows of the tile"
    if reason := next(planner.broken_rules(config), None) or _why_maxima_are_illegal(
        planner, config
    ):
        return reason
    if planner.plan(config).dispatches > 1 and _most_bindings(planner.problem) >= MAX_BINDINGS:
        return "the epilogue has too many tensors to leave a binding for a workspace"
    for requirement in planner.requirements(config):
        size = getattr(planner.problem, requirement.axis)
        if size is not None and not requirement.holds(size):
            return f"it runs only when {requirement}"
    return None


def _most_bindings(problem: Problem) -> int:
    """Each operand has at most its data, a scale, and a zero point or metadata."""
    results = len(problem.results) + 2 * len(problem.maxima)
    return 3 * (1 + problem.weights) + len(problem.inputs) + results


def _why_maxima_are_illegal(planner: Planner, config: KernelConfig) -> str | None:
    """Why the epilogue cannot take its maxima, if so. Each block must lie within one wave."""
    problem = planner.oriented(config)
    for block, wave in product(filter(None, problem.maxima), planner.plan(config).mma.wave_block):
        step, size = block_along(block, wave.axis), getattr(problem, wave.axis)
        if wave.block % step if step else size is None or size > wave.block:
            return "each block that the epilogue takes a maximum of must lie in one wave"
    return None


@lru_cache(maxsize=8)
def legal_configs(planner: Planner, batch_invariant: bool = False) -> Sequence[KernelConfig]:
    """The planner's candidates that can be built. If it has none, those for a dynamic M.

    A small M is offered only small tiles, and a merged kernel may need more waves than they have.
    """
    any_rows = replace(planner.problem, m=None)
    for source in (planner, planner_for(any_rows, planner.target)):
        candidates = dict.fromkeys(source.candidates())
        legal = [
            config for config in candidates if not why_illegal(planner, config, batch_invariant)
        ]
        if legal or planner.problem.m is None:
            break
    return legal


def predicted_time(planner: Planner, config: KernelConfig, rows: int = TYPICAL_SIZE) -> float:
    """The predicted time of a kernel, in microseconds. `rows` stands for a dynamic M."""
    problem = planner.problem
    sizes = zip((problem.m, problem.n, problem.k), (rows, TYPICAL_SIZE, TYPICAL_SIZE), strict=True)
    m, n, k = (max(1, guess if size is None else size) for size, guess in sizes)
    g = problem.g or _TYPICAL_GROUPS
    if not problem.grouping:
        return planner.microseconds(config, m, n, k, g)
    # Groups with counts are taken to be half full.
    mean, g = (m / min(g, m), min(g, m)) if problem.grouping.kind == "offsets" else (m / 2, g)
    times = [
        planner.microseconds(config, math.ceil(mean * share), n, k, g) for share in _UNEVENNESS
    ]
    return sum(times) / len(times)


def rank(problem: Problem, options: Options) -> list[tuple[str, float]]:
    """Every legal kernel with its predicted time, best first."""
    assert isinstance(options.target, Gpu)
    planner = planner_for(problem, options.target)
    legal = legal_configs(planner, options.batch_invariant)
    return sorted(((str(c), predicted_time(planner, c)) for c in legal), key=lambda entry: entry[1])


def select(problem: Problem, options: Options) -> tuple[Variant, ...]:
    """The kernels to build. The last one applies whatever the dynamic sizes turn out to be."""
    assert isinstance(options.target, Gpu)
    return select_with(planner_for(problem, options.target), options)


def select_with(planner: Planner, options: Options) -> tuple[Variant, ...]:
    problem, legal = planner.problem, legal_configs(planner, options.batch_invariant)
    tuned = options.tuned.get(problem.key)
    if options.single_dispatch or not options.repack:
        legal = [config for config in legal if planner.plan(config).dispatches == 1]
        tuned = tuned if tuned and planner.plan(tuned).dispatches == 1 else None
    # A ragged kernel expands a sparse operand, so it only serves where no other can.
    first = [config for config in legal if not (config.ragged and problem.is_sparse)] or legal
    if options.config:
        if reason := why_illegal(planner, options.config, options.batch_invariant):
            raise CompileError(f"the pinned kernel cannot be used: {reason}")
        if options.single_dispatch and planner.plan(options.config).dispatches > 1:
            raise CompileError("the pinned kernel cannot be used: it takes a second dispatch")
        variants = [Variant(options.config)]
    elif tuned and not why_illegal(planner, tuned, options.batch_invariant):
        variants = [Variant(tuned)]
    elif not legal:
        raise CompileError(f"no {options.target.name} kernel fits the matmul {problem.key}")
    elif problem.m is None:
        variants = _cover_rows(planner, first)
    else:
        variants = [Variant(min(first, key=lambda config: predicted_time(planner, config)))]

    def tested(config: KernelConfig) -> set[str]:
        return {requirement.axis for requirement in run_time_requirements(planner, config)}

    # An odd M or N costs a kernel less than an odd K does, so they fall back apart.
    for allowed in ({"k"}, set()):
        if any(tested(variant.config) - allowed for variant in variants):
            general = [config for config in legal if tested(config) <= allowed]
            variants.append(
                Variant(min(general, key=lambda config: predicted_time(planner, config)))
            )
    return (*variants[:-1], replace(variants[-1], rows=()))


def merging_pays(apart: Sequence[Problem], merged: Problem, options: Options) -> bool:
    """Whether one kernel is predicted to beat two matmuls, or one matmul and then a quantiser."""
    assert isinstance(options.target, Gpu)
    merged, *apart = (as_judged(problem, options) for problem in (merged, *apart))
    planners = [planner_for(problem, options.target) for problem in (merged, *apart)]
    choices = [available(planner, options) for planner in planners]
    if options.config or not all(choices):
        return bool(choices[0])

    def gain(rows: int) -> float:
        together, *times = (
            min(predicted_time(planner, config, rows) for config in configs)
            for planner, configs in zip(planners, choices, strict=True)
        )
        # What the first kernel writes, the second reads.
        moved = apart[0].result_bytes
        if len(apart) == 1:
            moved += sum(result.element_bytes for result in {*merged.results} - {*apart[0].results})
            times.append(_QUANTISER_MICROSECONDS)
        traffic = rows * (merged.n or TYPICAL_SIZE) * moved / planners[0].target.rates.memory_bytes
        return (sum(times) + traffic) / together

    rows = TYPICAL_ROWS if merged.m is None else [merged.m]
    return statistics.geometric_mean(map(gain, rows)) * _MERGING_MARGIN >= 1


def as_judged(problem: Problem, options: Options) -> Problem:
    """The problem on which merging and repacking are decided.

    They can change the order of a sum, so with `batch_invariant` they must not depend on M.
    """
    return replace(problem, m=None) if options.batch_invariant else problem


def available(planner: Planner, options: Options) -> Sequence[KernelConfig]:
    """The kernels that `select` would choose among. It must have one for any dynamic size."""
    legal = legal_configs(planner, options.batch_invariant)
    if all(run_time_requirements(planner, config) for config in legal):
        return []
    if options.config:
        return (
            []
            if why_illegal(planner, options.config, options.batch_invariant)
            else [options.config]
        )
    return legal


def _cover_rows(planner: Planner, legal: Sequence[KernelConfig]) -> list[Variant]:
    """Choose a few kernels so that, at every M, one of them is nearly the best of all."""
    # A requirement on M itself would send most batch sizes to the general kernel.
    usable = [c for c in legal if all(r.axis != "m" for r in planner.requirements(c))]
    sampled = _sampled_rows(planner.problem)
    predicted = in_parallel(lambda c: [predicted_time(planner, c, m) for m in sampled], usable, 128)
    # A row for each kernel, and a column for each M.
    losses = np.array(predicted) / np.min(predicted, axis=0)

    chosen: list[int] = []
    current = np.full(len(sampled), np.inf)
    while current.max() > _TOLERATED_LOSS and len(chosen) < planner.max_variants:
        # Take the kernel that leaves the least over the tolerated loss, and then the least in all.
        combined = np.minimum(current, losses)
        excess = np.sqrt(np.maximum(combined - _TOLERATED_LOSS, 0)).sum(axis=1)
        chosen.append(int(np.lexsort((combined.sum(axis=1), excess))[0]))
        current = combined[chosen[-1]]

    ranges: dict[KernelConfig, list[tuple[int, int]]] = {}
    first = 0
    samples = range(len(sampled))
    best = [usable[chosen[number]] for number in losses[chosen].argmin(axis=0)]
    for config, run in groupby(samples, best.__getitem__):
        *_, end = run
        last = _LARGEST_SIZE if end == samples[-1] else sampled[end]
        ranges.setdefault(config, []).append((first, last))
        first = last + 1
    return [Variant(config, tuple(rows)) for config, rows in ranges.items()]


def _sampled_rows(problem: Problem) -> Sequence[int]:
    """The values of M to compare kernels at.

    Groups differ in size, which blurs the steps in their time, so they need fewer.
    """
    if not problem.grouping:
        return _SAMPLED_ROWS
    sharers = problem.g or _TYPICAL_GROUPS if problem.grouping.kind == "offsets" else 1
    return [max(1, (sharers << doublings) // 16) for doublings in (0, 4, *range(6, 17))]
