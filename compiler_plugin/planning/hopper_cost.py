"""Predicts a Hopper kernel's time from its tile, its schedule and the problem's sizes.

An H100 lowers its clock as soon as the tensor cores are busy, so a large tile's time follows its
energy, not its cycles: multiplications, plus bytes through shared memory, plus bytes from L2.
"""

from dataclasses import dataclass

from compiler_plugin.planning.hopper_plan import ROW_BYTES, HopperPlan

_KIB = 1024


@dataclass(frozen=True)
class Rates:
    """In nanoseconds. benchmarks/fit_hopper_cost.py fits them to timings."""

    # Before the first multiplication, and after the last.
    launch: float = 593.0
    tensor_maps: float = 1080.0
    cluster: float = 443.0
    first_kib: float = 9.29
    # Multiplying one panel, for each thousand sums, or each KiB.
    multiply: float = 11.8
    shared_kib: float = 2.54
    l2_kib: float = 1.08
    promote: float = 0.125
    scale: float = 2.24
    # What a promoting warpgroup waits for each batch, when no other one fills the gap.
    drain: float = 13.9
    lone_promote: float = 1.21
    handover: float = 52.0
    # Loading one panel.
    tma_kib: float = 9.68
    tma_outside_kib: float = 35.0
    copy_kib: float = 10.7
    round_trip: float = 560.0
    memory_mib: float = 357.0
    # Finishing a tile, for each thousand results.
    next_tile: float = 730.0
    instruction: float = 1.32
    unbuffered_byte: float = 8.15
    direct_byte: float = 171.0
    exchange: float = 197.0
    last_store_byte: float = 30.9


def _ceil(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _slowest(*times: float) -> float:
    """Of things that overlap. They never quite do, so near-equals add a little."""
    return float(sum(each**8 for each in times) ** (1 / 8))


def microseconds(plan: HopperPlan, m: int, n: int, k: int, rates: Rates = Rates()) -> float:
    config, processors = plan.config, plan.target.processors
    rows = _ceil(m, config.tile_m * config.cluster_m) * config.cluster_m
    columns = _ceil(n, config.tile_n * config.cluster_n) * config.cluster_n
    tiles = rows * columns * config.split_k
    # A cluster must fit in one GPC, and not all GPCs hold a whole number of the larger ones.
    resident = processors if config.cluster <= 2 else max(1, processors * 10 // 11)
    waves: float = _ceil(tiles, resident)
    handovers: float = config.split_k - 1
    if config.scheduler == "streamk" and tiles % resident:
        waves, handovers = tiles / resident, 4 * _ceil(resident, tiles % resident)

    inside = m / rows + n / columns
    panels = _ceil(k, config.tile_k * config.split_k) * plan.panels
    main_loop = panels * _slowest(_multiplying(plan, rates), _loading(plan, inside, rates))
    epilogue = _finishing(plan, rates)
    between = max(0.0, epilogue - main_loop) if plan.takes_turns else epilogue
    busy = waves * main_loop + (_ceil(tiles, resident) - 1) * between

    result_bytes = sum(each.element_bytes for each in plan.problem.results)
    moved = (m + n) * k * plan.problem.lhs.element_bytes + m * n * result_bytes
    sums = config.tile_m * config.tile_n / _KIB
    start = rates.launch + rates.first_kib * plan.stage_bytes / _KIB
    start += rates.tensor_maps * (config.loader == "tma") + rates.cluster * (config.cluster > 1)
    # Split-K's workgroups are not persistent, so each wave of them starts afresh.
    start *= waves if config.split_k > 1 else 1
    end = epilogue + sums * (rates.last_store_byte * result_bytes + rates.exchange * handovers)
    total = start + _slowest(busy, moved / _KIB**2 * rates.memory_mib) + end
    # With every tile alike, handing them out at run time gains nothing unless SMs are shared.
    return total / 1000 * (1.01 if config.scheduler == "dynamic" else 1)


def _multiplying(plan: HopperPlan, rates: Rates) -> float:
    config, scales = plan.config, plan.scale_runs
    sums = config.tile_m * config.tile_n / _KIB
    # Each instruction reads its own 64 rows, and all of the columns again.
    through_shared = config.tile_m // 64 * (64 + config.tile_n) * ROW_BYTES / _KIB
    from_l2 = (
        (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) * ROW_BYTES / _KIB
    )
    time = rates.multiply * sums + rates.shared_kib * through_shared + rates.l2_kib * from_l2
    time += rates.handover / plan.panels
    if plan.promotes:
        intervals = plan.intervals / plan.panels
        each_sum = len(scales) == 2 and all(run.span == 1 for run in scales.values())
        time += intervals * sums * (rates.promote + rates.scale * (bool(scales) + 3 * each_sum))
        if config.groups_m == 1:
            batches = 1 if plan.overlaps_intervals else plan.intervals * plan.slabs
            time += rates.drain * batches / plan.panels + rates.lone_promote * intervals * sums
    return time


def _loading(plan: HopperPlan, inside: float, rates: Rates) -> float:
    """`inside` is how many of a panel's rows lie within the operands, on average."""
    config = plan.config
    real = inside * ROW_BYTES / _KIB
    outside = plan.panel_bytes / _KIB - real
    if config.loader == "tma":
        issue = rates.tma_kib * real + rates.tma_outside_kib * outside
    else:
        issue = rates.copy_kib * (real + outside / 2)
    return max(issue, rates.round_trip / ((config.stages - 1) * plan.panels))


def _finishing(plan: HopperPlan, rates: Rates) -> float:
    config, problem = plan.config, plan.problem
    result_bytes = sum(each.element_bytes for each in problem.results)
    if config.writer == "tma":
        storing = rates.unbuffered_byte * (1 - plan.store_buffers / plan.store_pieces)
    else:
        storing = rates.direct_byte
    each = rates.instruction * problem.epilogue_cost + storing * result_bytes
    return rates.next_tile + each * config.tile_m * config.tile_n / _KIB
