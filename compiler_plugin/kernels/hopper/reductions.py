"""Combine the sums of workgroups that shared a tile's K, always in the same order."""

from collections.abc import Callable

from compiler_plugin.ir.control import branch, loop, spin_until, when
from compiler_plugin.ir.memory import Pointer, allocate_global
from compiler_plugin.ir.values import Int, as_val
from compiler_plugin.kernels import nvidia
from compiler_plugin.kernels.fragments import Fragment
from compiler_plugin.kernels.hopper.schedulers import StreamKScheduler, Work
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.planning.hopper_plan import WARP, WARPGROUP

Finish = Callable[[Fragment], None]

_ATOM_BYTES = 16


class _Exchange:
    """Slots that each hold a tile's sums just as the consumers' registers do, coalesced."""

    def __init__(self, group: Workgroup) -> None:
        self.threads = group.config.groups_m * WARPGROUP
        self.slot_bytes = group.config.tile_m * group.config.tile_n * 4
        self.own = (group.thread - WARPGROUP) * _ATOM_BYTES

    def _atoms(self, start: Pointer, slot: Int, count: int) -> list[Pointer]:
        first = start + (self.own + slot * self.slot_bytes)
        return [first + number * self.threads * _ATOM_BYTES for number in range(count)]

    def write(self, start: Pointer, slot: Int, sums: Fragment) -> None:
        for at, atom in zip(self._atoms(start, slot, len(sums.atoms)), sums.atoms, strict=True):
            at.store(atom)

    def add(self, start: Pointer, slot: Int, sums: Fragment) -> Fragment:
        places = self._atoms(start, slot, len(sums.atoms))
        return sums + sums.with_atoms([at.load(sums.atoms[0].type) for at in places])


def across_cluster(group: Workgroup, sums: Fragment, finish: Finish) -> None:
    """Split-K: the others write to the first one's shared memory. It needs no workspace."""
    exchange, slots, rank = _Exchange(group), group.region("partial_sums"), as_val(group.rank)
    with when(rank > 0):
        exchange.write(nvidia.in_workgroup(slots, 0), rank - 1, sums)
    nvidia.arrive_cluster()
    nvidia.wait_cluster()
    with when(rank.equals(0)):
        for slot in range(group.config.split_k - 1):
            sums = exchange.add(slots, slot, sums)
        finish(sums)


def across_stream(scheduler: StreamKScheduler, work: Work, sums: Fragment, finish: Finish) -> None:
    """Stream-K: whoever began the tile collects the rest, through a slot for each workgroup."""
    group = scheduler.group
    exchange, workgroups = _Exchange(group), group.plan.target.processors
    warps = exchange.threads // WARP
    slots = allocate_global("partial_sums", workgroups * exchange.slot_bytes)
    flags = allocate_global("partial_sums_ready", workgroups * warps * 4) + (group.warp - 4) * 4

    def hand_over() -> tuple[()]:
        exchange.write(slots, group.id, sums)
        nvidia.sync_warp()
        with when(group.lane.equals(0)):
            nvidia.store_release(flags + group.id * (warps * 4), as_val(1))
        return ()

    def collect() -> tuple[()]:
        with loop(group.id + 1, group.id + 1 + scheduler.helpers(work), carry=sums) as helper:
            flag = flags + helper.index * (warps * 4)
            spin_until(lambda: nvidia.load_acquire(flag).equals(1))
            helper.carry = exchange.add(slots, helper.index, helper.carry)
            nvidia.sync_warp()
            with when(group.lane.equals(0)):
                flag.store(as_val(0))  # for the next launch
        finish(helper.carry)
        return ()

    branch(as_val(work.first_step).equals(0), collect, hand_over)
