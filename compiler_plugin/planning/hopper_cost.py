"""Predicts a Hopper kernel's time from its tile, its schedule and the problem's sizes.

An H100 lowers its clock when the tensor cores stay busy, so a large tile's time follows its
energy, not its cycles: multiplications, plus bytes through shared memory, plus bytes from L2.
"""

from dataclasses import dataclass

from compiler_plugin.planning.hopper_plan import ROW_BYTES, HopperPlan

_KIB = 1024
_L2_BYTES = 50 << 20
_THROTTLE_NANOSECONDS = 30_000
#: The difference between short kernels that are alike but for being launched in clusters.
_CLUSTER_NANOSECONDS = 700


@dataclass(frozen=True)
class Rates:
    """In nanoseconds. benchmarks/fit_hopper_cost.py fits them to timings."""

    # Before the first multiplication, and after the last.
    launch: float = 1700.0
    tensor_maps: float = 1300.0
    first_kib: float = 12.0
    # Multiplying one panel, for each thousand sums, or each KiB.
    multiply: float = 13.4
    shared_kib: float = 1.57
    l2_kib: float = 2.61
    cool_multiply: float = 3.88
    promote: float = 0.0376
    scale: float = 1.96
    # What a promoting warpgroup waits for each batch, when no other one fills the gap.
    drain: float = 5.5
    lone_promote: float = 0.509
    each_stage: float = 21.2
    # Loading one panel.
    tma_kib: float = 9.62
    tma_outside_kib: float = 14.2
    copy_kib: float = 11.8
    round_trip: float = 399.0
    multicast_trip: float = 1230.0
    memory_mib: float = 383.0
    # Finishing a tile, for each thousand results.
    next_tile: float = 174.0
    instruction: float = 5.39
    unbuffered_byte: float = 5.27
    direct_byte: float = 26.6
    split_exchange: float = 15.0
    stream_exchange: float = 60.9
    stream_helper: float = 0.422
    last_store_byte: float = 2.76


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
    waves = _ceil(tiles, resident)
    panels = _ceil(k, config.tile_k * config.split_k) * plan.panels
    sums = config.tile_m * config.tile_n / _KIB
    heat = min(1.0, waves * panels * sums * rates.multiply / _THROTTLE_NANOSECONDS)
    panel = _slowest(_multiplying(plan, heat, rates), _loading(plan, m / rows + n / columns, rates))
    epilogue = _finishing(plan, rates)
    between = max(0.0, epilogue - panels * panel) if plan.takes_turns else epilogue
    busy = waves * panels * panel + (waves - 1) * between

    operand_bytes = (m + n) * k * plan.problem.lhs.element_bytes
    if config.scheduler == "streamk" and (left := tiles % resident):
        # Workgroups that stream are each at another K, so they share nothing that L2 had to drop.
        reread = resident * plan.panel_bytes / _KIB**2 * rates.memory_mib
        streaming = max(panel, reread * min(1.0, operand_bytes / _L2_BYTES))
        busy += panels * (left / resident * streaming - panel)
        busy += sums * (rates.stream_exchange + rates.stream_helper * _ceil(resident, left))

    result_bytes = sum(each.element_bytes for each in plan.problem.results)
    memory = (operand_bytes + m * n * result_bytes) / _KIB**2 * rates.memory_mib
    start = rates.launch + rates.first_kib * plan.stage_bytes / _KIB
    start += rates.tensor_maps * (config.loader == "tma") + _CLUSTER_NANOSECONDS * (
        config.cluster > 1
    )
    end = epilogue + sums * rates.last_store_byte * result_bytes
    if config.split_k > 1:
        # These workgroups are not persistent, so each wave of them starts afresh.
        start = waves * (start + sums * rates.split_exchange * (config.split_k - 1))
    # With every tile alike, handing them out at run time gains nothing unless SMs are shared.
    return (
        (start + _slowest(busy, memory) + end)
        / 1000
        * (1.01 if config.scheduler == "dynamic" else 1)
    )


def _multiplying(plan: HopperPlan, heat: float, rates: Rates) -> float:
    """`heat` goes from 0 for a kernel too short to be throttled, to 1."""
    config, scales = plan.config, plan.scale_runs
    sums = config.tile_m * config.tile_n / _KIB
    # Each instruction reads its own 64 rows, and all of the columns again.
    through_shared = config.tile_m // 64 * (64 + config.tile_n) * ROW_BYTES / _KIB
    from_l2 = (
        (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) * ROW_BYTES / _KIB
    )
    moving = rates.shared_kib * through_shared + rates.l2_kib * from_l2
    time = rates.multiply * sums + heat * moving + (1 - heat) * rates.cool_multiply * sums
    time += rates.each_stage / plan.panels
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
    trip = rates.multicast_trip if config.cluster_m * config.cluster_n > 1 else rates.round_trip
    return max(issue, trip / ((config.stages - 1) * plan.panels))


def _finishing(plan: HopperPlan, rates: Rates) -> float:
    config, problem = plan.config, plan.problem
    result_bytes = sum(each.element_bytes for each in problem.results)
    if config.writer == "tma":
        unbuffered = (plan.store_pieces - plan.store_buffers) * plan.store_columns
        storing = rates.unbuffered_byte * unbuffered / (plan.slabs * config.tile_n)
    else:
        storing = rates.direct_byte
    each = rates.instruction * problem.epilogue_cost + storing * result_bytes
    return rates.next_tile + each * config.tile_m * config.tile_n / _KIB
