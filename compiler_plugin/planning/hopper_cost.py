"""Predicts a Hopper kernel's time from its tile, its schedule and the problem's sizes.

An H100 lowers its clock when the tensor cores stay busy, so a large tile's time follows its
energy, not its cycles: multiplications, plus bytes through shared memory, plus bytes from L2.
"""

from dataclasses import dataclass

from compiler_plugin.planning import converting_cost
from compiler_plugin.planning.parts.epilogue import TmaWriterPlan
from compiler_plugin.planning.parts.scales import ScaleRingPlan
from compiler_plugin.planning.parts.schedulers import MOST_SHARES
from compiler_plugin.planning.plan import GemmPlan
from compiler_plugin.planning.tma import ROW_BYTES
from compiler_plugin.rounding import ceil_div

_KIB = 1024
_L2_BYTES = 50 << 20
_THROTTLE_NANOSECONDS = 30_000
#: The nanoseconds that a sparse kernel waits for each KiB of shared memory that is written or read.
_SPARSE_KIB = 4.15
#: The nanoseconds that it waits for each KiB from L2, and for each row's values and metadata in a
#: stage, without and with multicast.
_SPARSE_L2_KIB, _SPARSE_ROW, _SPARSE_MULTICAST_ROW = 13.0, 2.6, 2.0
#: The bandwidth lost in streaming many experts' weights, if a row is read `ROW_BYTES` at a time.
_SHORT_RUN_LOSS = 0.1
#: The nanoseconds that a group's last tile takes longer to store, since TMA cannot do that.
_GROUP_END = 300.0
#: The nanoseconds that the first of their two dispatches adds to the dynamic scheduler and to
#: stream-K, and those in which stream-K adds each thousand sums of a share.
_DYNAMIC_START, _STREAM_START, _STREAM_SHARE = 2000.0, 5000.0, 75.0


@dataclass(frozen=True)
class Rates:
    """The cost model's rates, in nanoseconds, as benchmarks/fit_hopper_cost.py fits them."""

    # Before the first multiplication, and after the last.
    launch: float = 1740.0
    tensor_maps: float = 705.0
    cluster: float = 372.0
    first_kib: float = 8.54
    # Multiplying one panel, for each thousand sums, or each KiB.
    multiply: float = 11.0
    shared_kib: float = 2.51
    l2_kib: float = 1.64
    cool_multiply: float = 6.36
    promote: float = 0.106
    scale: float = 1.52
    column_scale: float = 3.29
    # What a promoting warpgroup waits for each batch, when no other one fills the gap.
    drain: float = 61.1
    lone_promote: float = 0.564
    # Widening 64 rows of a panel in registers, for each instruction that a word takes.
    unpack: float = 8.01
    unpack_beside: float = 11.9
    each_stage: float = 20.6
    # Loading one panel.
    tma_kib: float = 8.44
    tma_outside_kib: float = 12.9
    copy_kib: float = 10.8
    multicast_outside_kib: float = 18.8
    multicast_trip: float = 1550.0
    reread_mib: float = 32.6
    memory_mib: float = 305.0
    # Finishing a tile, for each thousand results.
    next_tile: float = 316.0
    instruction: float = 7.82
    unbuffered_byte: float = 8.25
    direct_byte: float = 48.6
    split_start: float = 170.0
    split_exchange: float = 36.9
    tma_store: float = 1240.0
    last_store_byte: float = 15.9


def _slowest(first: float, second: float) -> float:
    """The time of activities that overlap. They never quite do, so near-equal ones add a little."""
    return float((first**8 + second**8) ** (1 / 8))


def microseconds(
    plan: GemmPlan, m: int, n: int, k: int, rates: Rates = Rates(), g: int = 1
) -> float:
    config, processors = plan.config, plan.target.processors
    rows, columns = _grid(plan, m, n)
    tiles = g * rows * columns * config.split_k
    # A cluster must fit in one GPC, and not all GPCs hold a whole number of the larger ones.
    resident = processors if plan.cluster <= 2 else max(1, processors * 10 // 11)
    waves = ceil_div(tiles, resident)
    panels = ceil_div(k, config.tile_k * config.split_k) * plan.stage.panels
    sums = config.tile_m * config.tile_n / _KIB
    heat = min(1.0, waves * panels * sums * rates.multiply / _THROTTLE_NANOSECONDS)
    multiplying, epilogue = _multiplying(plan, heat, rates), _finishing(plan, rates)
    if plan.problem.grouping and config.writer == "tma":
        epilogue += _GROUP_END / (columns if config.swap else rows)
    if plan.staged.converted:
        panel = converting_cost.panel_nanoseconds(plan, multiplying)
    else:
        panel = _panel(plan, m, n, waves, multiplying, rates)
    between = max(0.0, epilogue - panels * panel) if plan.specialised.takes_turns else epilogue
    busy = waves * panels * panel + (waves - 1) * between

    exchange = 0.0
    operand_bytes = g * plan.staged.stored_bytes(m, n, k)
    if config.scheduler == "streamk" and (left := tiles % resident):
        # Workgroups that stream are each at another K, so they share nothing that L2 had to drop.
        reread = resident * plan.stage.panel_bytes / _KIB**2 * rates.memory_mib
        streaming = max(panel, reread * min(1.0, operand_bytes / _L2_BYTES))
        shares = min(resident / left, panels / plan.stage.panels, MOST_SHARES)
        busy += panels * (streaming / shares - panel)
        # A workgroup's share may straddle two tiles, which gives a tile one more.
        exchange = sums * _STREAM_SHARE * (shares + bool(resident % left))

    result_bytes = plan.problem.result_bytes
    written = g * m * n / plan.problem.weights * result_bytes
    memory = (operand_bytes + written) / _KIB**2 * rates.memory_mib
    if plan.problem.grouping:
        memory *= 1 + _SHORT_RUN_LOSS * ROW_BYTES / _run_bytes(plan)
    reads = plan.staged.stored_bytes(m * columns / config.cluster_n, n * rows / config.cluster_m, k)
    memory += (g * reads - operand_bytes) / _KIB**2 * rates.reread_mib
    start = rates.launch + rates.first_kib * plan.stage.bytes / _KIB
    start += rates.tensor_maps * (config.loader == "tma") + rates.cluster * (plan.cluster > 1)
    end = exchange + epilogue + sums / plan.problem.weights * rates.last_store_byte * result_bytes
    end += rates.tma_store * (config.writer == "tma")
    if config.split_k > 1:
        # These workgroups are not persistent, so each wave of them starts afresh.
        start = waves * (
            start + rates.split_start + sums * rates.split_exchange * (config.split_k - 1)
        )
    # With every tile alike, handing them out at run time gains nothing unless SMs are shared.
    start += {"static": 0, "dynamic": _DYNAMIC_START, "streamk": _STREAM_START}[config.scheduler]
    return (start + _slowest(busy, memory) + end) / 1000


def _lhs_row_bytes(plan: GemmPlan) -> int:
    """The bytes that each row of the left operand has in one panel."""
    return plan.stage.tile_bytes("m") // plan.config.tile_m


def _run_bytes(plan: GemmPlan) -> int:
    """How much of a row of the program's right operand one stage reads."""
    weights = plan.problem.lhs if plan.config.swap else plan.problem.rhs
    return plan.config.tile_k * weights.bits // 8


def _panel(plan: GemmPlan, m: int, n: int, waves: int, multiplying: float, rates: Rates) -> float:
    """The time for one panel in the slowest workgroup, which meets the tiles at an edge most."""
    config = plan.config
    if plan.problem.g != 1:
        # Past an edge lie another group's rows, which load like any others.
        return _slowest(multiplying, _loading(plan, config.tile_m, config.tile_n, rates))
    height, width = min(m, config.tile_m), min(n, config.tile_n)
    time = whole = _slowest(multiplying, _loading(plan, height, width, rates))
    rows, columns = _grid(plan, m, n)
    last_tiles = {
        "m": (rows, max(0, m - (rows - 1) * config.tile_m), width),
        "n": (columns, height, max(0, n - (columns - 1) * config.tile_n)),
    }
    for axis, (count, *inside) in last_tiles.items():
        if axis not in plan.scheduler.overlapping_axes and inside != [height, width]:
            edge = _slowest(multiplying, _loading(plan, inside[0], inside[1], rates))
            is_always = axis == "m" and plan.target.processors % count == 0
            time += max(0.0, edge - whole) * (1.0 if is_always else ceil_div(waves, count) / waves)
    return time


def _grid(plan: GemmPlan, m: int, n: int) -> tuple[int, int]:
    """The rows and columns of tiles, with any that only fill up a cluster."""
    config = plan.config
    rows = ceil_div(m, config.tile_m * config.cluster_m) * config.cluster_m
    return rows, ceil_div(n, config.tile_n * config.cluster_n) * config.cluster_n


def _multiplying(plan: GemmPlan, heat: float, rates: Rates) -> float:
    """The time to multiply a panel.

    `heat` goes from 0, for a kernel too short to be throttled, to 1.
    """
    config = plan.config
    scales = plan.scales.runs if isinstance(plan.scales, ScaleRingPlan) else {}
    sums = config.tile_m * config.tile_n / _KIB
    share = _lhs_row_bytes(plan) / ROW_BYTES
    # Each instruction reads its own 64 rows, and all of the columns again.
    through_shared = (
        config.tile_m // 64 * (64 * share * plan.mma.strips + config.tile_n) * ROW_BYTES / _KIB
    )
    from_l2 = (
        (config.tile_m * share / config.cluster_n + config.tile_n / config.cluster_m)
        * ROW_BYTES
        / _KIB
    )
    moving = rates.shared_kib * through_shared + rates.l2_kib * from_l2
    time = rates.multiply * sums + heat * moving + (1 - heat) * rates.cool_multiply * sums
    if plan.staged.is_sparse:
        time = _SPARSE_KIB * (through_shared + plan.stage.panel_bytes / _KIB)
    waits = plan.mma.promotes or config.unpack or config.loader == "copy"
    time += rates.each_stage / plan.stage.panels * waits
    if plan.mma.promotes:
        intervals = plan.mma.intervals / plan.stage.panels
        each_sum = len(scales) == 2 and all(run.span == 1 for run in scales.values())
        time += intervals * sums * (rates.promote + rates.scale * (bool(scales) + 3 * each_sum))
        if "n" in scales and not each_sum:
            time += intervals * config.tile_m / 128 * rates.column_scale * scales["n"].count
        if config.groups_m == 1:
            batches = (
                1
                if plan.mma.overlaps_intervals
                else plan.mma.intervals * plan.mma.slabs * plan.mma.strips
            )
            time += (
                rates.drain * batches / plan.stage.panels + rates.lone_promote * intervals * sums
            )
    if config.unpack:
        words = plan.staged.operands["m"].instructions / 4 * config.tile_m / 64
        widening = rates.unpack * words
        # One warpgroup widens while another multiplies, which slows that a little.
        time = _slowest(
            time + rates.unpack_beside * words, (time + 2 * widening) / plan.specialised.warpgroups
        )
    return time


def _loading(plan: GemmPlan, rows: int, columns: int, rates: Rates) -> float:
    """The time to load a panel with `rows` and `columns` inside the operands.

    TMA is slow at filling in zeros.
    """
    config = plan.config
    real = (rows * _lhs_row_bytes(plan) + columns * ROW_BYTES) / _KIB
    outside = plan.stage.panel_bytes / _KIB - real
    if config.loader != "tma":
        return rates.copy_kib * (real + outside / 2)
    zeros = rates.multicast_outside_kib if config.cluster_n > 1 else rates.tma_outside_kib
    issue = rates.tma_kib * real + zeros * outside
    if plan.staged.is_sparse:
        own = (
            rows * _lhs_row_bytes(plan) / config.cluster_n + columns * ROW_BYTES / config.cluster_m
        )
        each_row = _SPARSE_MULTICAST_ROW if config.cluster_n > 1 else _SPARSE_ROW
        return max(issue, _SPARSE_L2_KIB * own / _KIB, each_row * rows / plan.stage.panels)
    if config.cluster_m * config.cluster_n == 1:
        return issue
    return max(issue, rates.multicast_trip / ((config.stages - 1) * plan.stage.panels))


def _finishing(plan: GemmPlan, rates: Rates) -> float:
    config, problem = plan.config, plan.problem
    if isinstance(writer := plan.writer, TmaWriterPlan):
        unbuffered = (writer.pieces - writer.buffers) * writer.columns
        storing = rates.unbuffered_byte * unbuffered / (plan.mma.slabs * plan.tiling.tile_n)
    else:
        storing = rates.direct_byte
    per_element = rates.instruction * problem.epilogue_cost + storing * problem.result_bytes
    return rates.next_tile + per_element * config.tile_m * plan.tiling.tile_n / _KIB
