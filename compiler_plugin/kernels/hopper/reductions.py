"""Combine the sums of workgroups that shared a tile's K, always in the same order."""

from collections.abc import Callable

from compiler_plugin.gpu.fragments import Fragment
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.isa.nvidia import Barrier
from compiler_plugin.gpu.schedule.split_k import PartialSums
from compiler_plugin.ir.control import keep_rolled, loop, when
from compiler_plugin.ir.values import as_val
from compiler_plugin.kernels.hopper.schedulers import StreamKScheduler, StreamKShares, Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARPGROUP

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


def store_share(scheduler: StreamKShares, work: Work, sums: Fragment) -> None:
    """Leave a piece's sums in the workspace, in stream-K's first dispatch."""
    workspace = scheduler.workgroup.arguments.workspace
    assert workspace
    _slots(scheduler.workgroup).store(workspace, scheduler.slot(work), sums)


def add_shares(scheduler: StreamKScheduler, work: Work, sums: Fragment) -> Fragment:
    """Add what stream-K's first dispatch left of a tile, in the order of K."""
    slots, workspace = _slots(scheduler.workgroup), scheduler.workgroup.arguments.workspace
    assert workspace
    with loop(*scheduler.slots(work), carry=sums) as slot:
        keep_rolled()
        slot.carry = slots.add(workspace, slot.index, slot.carry)
    return slot.carry
