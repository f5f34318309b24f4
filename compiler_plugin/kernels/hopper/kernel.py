"""The Hopper GEMM, assembled from its parts. One warpgroup loads while the others multiply."""

from dataclasses import dataclass, replace
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from compiler_plugin.gpu.arguments import Arguments, Sizes
from compiler_plugin.gpu.epilogue.epilogue import Epilogue
from compiler_plugin.gpu.epilogue.scaled_sums import RangeWatch
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.ring import Ring, Turns
from compiler_plugin.gpu.schedule.tile_order import TileOrder
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import ops
from compiler_plugin.ir.control import branch, when
from compiler_plugin.ir.values import Int, as_val
from compiler_plugin.kernels.hopper import reductions, schedulers
from compiler_plugin.kernels.hopper.inputs import EarlyInputs
from compiler_plugin.kernels.hopper.loaders import loader_for
from compiler_plugin.kernels.hopper.main_loop import MainLoop
from compiler_plugin.kernels.hopper.maps import Maps
from compiler_plugin.kernels.hopper.schedulers import (
    DynamicScheduler,
    GroupedScheduler,
    StaticScheduler,
    StreamKScheduler,
    StreamKShares,
    Work,
)
from compiler_plugin.kernels.hopper.start import Start
from compiler_plugin.kernels.hopper.workgroup import Workgroup
from compiler_plugin.kernels.hopper.writer import TmaWriter, result_boxes
from compiler_plugin.kernels.kernel import Kernel, WorkspaceAccess
from compiler_plugin.planning.hopper_plan import HopperPlan


@dataclass(frozen=True)
class HopperKernel(Kernel):
    #: The dynamic and stream-K schedulers take two dispatches. This is set in the first, which
    #: fills the workspace: with a counter of zero, or with partial sums.
    prepares: bool = False

    def dispatches(self) -> tuple[Kernel, ...]:
        return (
            (self,) if self.config.scheduler == "static" else (replace(self, prepares=True), self)
        )

    @property
    def workspace_access(self) -> WorkspaceAccess | None:
        if self.config.scheduler == "static":
            return None
        return (
            "write" if self.prepares else "update" if self.config.scheduler == "dynamic" else "read"
        )

    def workspace_words(self, sizes: Sizes) -> Int:
        return schedulers.workspace_words(self.plan, sizes)

    @property
    def _clears_counter(self) -> bool:
        return self.prepares and self.config.scheduler == "dynamic"

    @cached_property
    def plan(self) -> HopperPlan:
        return HopperPlan(self.problem, self.config, self.target)

    @property
    def threads(self) -> int:
        return 1 if self._clears_counter else self.plan.threads

    def workgroups(self, sizes: Sizes) -> Int:
        if self._clears_counter:
            return 1
        return schedulers.cluster_count(self.plan, sizes) * self.config.cluster

    def attributes(self) -> dict[str, ir.Attribute]:
        # `setmaxnreg` is ignored unless the kernel's registers are capped at entry.
        attributes = {"nvvm.minctasm": ops.integer_attribute(1, "i32")}
        if self.config.cluster > 1:
            attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([self.config.cluster, 1, 1])
        return attributes

    def build(self, arguments: Arguments) -> None:
        if self._clears_counter:
            assert arguments.workspace
            arguments.workspace.store(as_val(0))
        else:
            _Parts(Workgroup.enter(self.plan, arguments), stores_results=not self.prepares).run()


class _Parts:
    def __init__(self, workgroup: Workgroup, stores_results: bool) -> None:
        plan, config = workgroup.plan, workgroup.config
        self.workgroup = workgroup
        self.start = Start(workgroup)
        self.loader = loader_for(workgroup)
        self.turns = Turns(workgroup.region("turn_barriers")) if plan.takes_turns else None
        self.ring = Ring(
            workgroup.region("stage_barriers"),
            config.stages,
            self.loader.fillers,
            readers=4 * config.groups_m,
            sharers=config.cluster_m * config.cluster_n,
        )
        self.scheduler: StaticScheduler
        if config.scheduler == "dynamic":
            self.scheduler = DynamicScheduler(workgroup, self.loader.warps + 4 * plan.consumers)
        elif config.scheduler == "streamk":
            self.scheduler = (StreamKScheduler if stores_results else StreamKShares)(workgroup)
        elif plan.problem.grouping:
            self.scheduler = GroupedScheduler(workgroup)
        else:
            self.scheduler = StaticScheduler(workgroup)
        stores = result_boxes(workgroup) if stores_results else []
        self.maps = Maps.allocate(workgroup, self.loader.boxes(), stores)
        self.writer = TmaWriter(workgroup, self.maps.stores) if self.maps.stores else None

    def run(self) -> None:
        branch(self.workgroup.is_producer, self._produce, self._consume)
        if self.ring.sharers > 1:
            # Its neighbours may still signal this workgroup's barriers.
            nvidia.arrive_cluster()
            nvidia.wait_cluster()

    def _initialise_barriers(self) -> None:
        for part in (self.ring, self.scheduler, self.turns, self.writer):
            if part:
                part.initialise()
        self.loader.initialise(self.scheduler, self.ring)
        if self.workgroup.config.split_k > 1:
            reductions.expect_partial_sums(self.workgroup)
        nvvm.fence_mbarrier_init()

    def _claim_registers(self, count: int, action: nvvm.SetMaxRegisterAction) -> None:
        """Set this warpgroup's register count. With one consumer, all threads keep their 255."""
        if self.workgroup.plan.consumers > 1:
            nvvm.setmaxregister(count, action)

    def _produce(self) -> None:
        registers = self.workgroup.plan.producer_registers
        self._claim_registers(registers, nvvm.SetMaxRegisterAction.decrease)
        with self.start.producer(self._initialise_barriers):
            self.maps.build_for_loads()
        if self.writer:
            self.writer.prepare()
        self.loader.produce(self.scheduler, self.ring, self.maps.loads)
        self.scheduler.serve()
        self.maps.unlock()

    def _consume(self) -> None:
        workgroup = self.workgroup
        with self.start.consumers():
            self.loader.prime(self.scheduler)
        self._claim_registers(workgroup.plan.consumer_registers, nvvm.SetMaxRegisterAction.increase)

        def visit(work: Work) -> None:
            with when((work.ordinal & 1).equals(workgroup.consumer) if self.turns else None):
                self._compute(work)

        self.scheduler.for_each(visit)
        if self.writer:
            self.writer.drain()
        self.maps.finish()

    def _compute(self, work: Work) -> None:
        workgroup, turns, writer = self.workgroup, self.turns, self.writer
        if isinstance(self.scheduler, StreamKShares):
            share = MainLoop(workgroup, self.ring).run(work, issued=lambda: None)
            reductions.store_share(self.scheduler, work, share)
            return
        inputs = EarlyInputs.fetch(workgroup, work)
        if turns:
            turns.wait_for(work.ordinal)
        sums = MainLoop(workgroup, self.ring).run(
            work, issued=lambda: turns.pass_on(work.ordinal, workgroup.lane) if turns else None
        )

        def finish(total: Fragment) -> None:
            row, column = first_element(total.layout, workgroup.warpgroup_thread)
            row, column = work.row + workgroup.warpgroup_row + row, work.column + column
            total = total.times(workgroup.plan.staged.factor)
            order, team = (
                TileOrder(workgroup.plan.tiling, workgroup.arguments.sizes),
                Team(workgroup.plan.target, workgroup.thread),
            )
            tile = order.height, order.width
            arguments = workgroup.arguments.within(work.group)
            run = workgroup.plan.scales.runs.get("n")
            watch = RangeWatch(workgroup.plan.checks, run.span if run else 1)
            epilogue = inputs.share(
                Epilogue(arguments, total, row, column, tile, team, watch=watch)
            )
            if writer:
                writer.store(epilogue, work)
            else:
                epilogue.store()

        if workgroup.config.split_k > 1:
            reductions.across_cluster(workgroup, sums, finish)
        elif isinstance(self.scheduler, StreamKScheduler):
            finish(reductions.add_shares(self.scheduler, work, sums))
        else:
            finish(sums)
