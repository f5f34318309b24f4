"""Combine the sums of workgroups that shared a tile's K, always in the same order."""

from collections.abc import Callable

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.gpu.schedule.split_k import SUM_BYTES, PartialSums
from compiler_plugin.ir.control import branch, loop, spin_until, when
from compiler_plugin.ir.memory import allocate_global
from compiler_plugin.ir.values import as_val
from compiler_plugin.kernels.hopper.schedulers import StreamKScheduler, Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARP, WARPGROUP

Finish = Callable[[Fragment], None]


def _slots(workgroup: Workgroup) -> PartialSums:
    layout, threads = workgroup.plan.instruction.accumulator, workgroup.config.groups_m * WARPGROUP
    return PartialSums.of(layout, workgroup.thread - WARPGROUP, threads)


def expect_partial_sums(workgroup: Workgroup) -> None:
    """One thread prepares `across_cluster`'s barrier, before the cluster first synchronises."""
    received = Barrier(workgroup.region("sums_barrier"))
    received.initialise(arrivals=1)
    received.arrive_expecting(workgroup.plan.shared_regions["partial_sums"])


def across_cluster(workgroup: Workgroup, sums: Fragment, finish: Finish) -> None:
    """Add split-K's sums in the shared memory of the cluster's first workgroup."""
    slots, start = _slots(workgroup), workgroup.region("partial_sums")
    rank = as_val(workgroup.rank)
    received = Barrier(workgroup.region("sums_barrier"))
    with when(rank > 0):
        remote = Barrier(nvidia.in_workgroup(received.at, 0))
        for at, atom in slots.places(nvidia.in_workgroup(start, 0), rank - 1, sums):
            remote.send(atom.bitcast("f32"), to=at)
    with when(rank.equals(0)):
        received.wait(parity=as_val(0))
        for slot in range(workgroup.config.split_k - 1):
            sums = slots.add(start, slot, sums)
        finish(sums)


def across_stream(scheduler: StreamKScheduler, work: Work, sums: Fragment, finish: Finish) -> None:
    """Add stream-K's sums.

    The workgroup that began a tile collects the rest, through a slot for each workgroup.
    """
    workgroup = scheduler.workgroup
    config, workgroups = workgroup.config, workgroup.plan.target.processors
    size = workgroups * config.tile_m * config.tile_n * SUM_BYTES
    slots, start = _slots(workgroup), allocate_global("partial_sums", size)
    warps = config.groups_m * WARPGROUP // WARP
    flags = allocate_global("partial_sums_ready", workgroups * warps * 4) + (workgroup.warp - 4) * 4

    def hand_over() -> tuple[()]:
        slots.store(start, workgroup.id, sums)
        nvidia.sync_warp()
        with when(workgroup.lane.equals(0)):
            nvidia.store_release(flags + workgroup.id * (warps * 4), as_val(1))
        return ()

    def collect() -> tuple[()]:
        with loop(
            workgroup.id + 1, workgroup.id + 1 + scheduler.helpers(work), carry=sums
        ) as helper:
            flag = flags + helper.index * (warps * 4)
            spin_until(lambda: nvidia.load_acquire(flag).equals(1))
            helper.carry = slots.add(start, helper.index, helper.carry)
            nvidia.sync_warp()
            with when(workgroup.lane.equals(0)):
                flag.store(as_val(0))  # for the next launch
        finish(helper.carry)
        return ()

    branch(as_val(work.first_step).equals(0), collect, hand_over)
