"""The warp-specialised pipeline: a producer warpgroup loads while the others multiply."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from iree.compiler.dialects import nvvm

from compiler_plugin.gpu.copy.tensor_maps import Box
from compiler_plugin.gpu.isa import nvidia
from compiler_plugin.gpu.pipeline.loaders import loader_for
from compiler_plugin.gpu.pipeline.maps import Maps
from compiler_plugin.gpu.pipeline.overlap import prefetch_weights
from compiler_plugin.gpu.pipeline.pipeline import Pipeline
from compiler_plugin.gpu.pipeline.ring import Ring, Turns
from compiler_plugin.gpu.pipeline.start import Start
from compiler_plugin.gpu.schedule.scheduler import Scheduler, Work
from compiler_plugin.gpu.stage import Stage
from compiler_plugin.gpu.workgroup import Workgroup
from compiler_plugin.ir.control import branch, when
from compiler_plugin.ir.values import Val, as_val, constant
from compiler_plugin.planning.parts.mma import WARP


class Specialised(Pipeline[Val]):
    """The pipeline with a producer. A consumer holds whether the next stage is known to be full."""

    def __init__(self, workgroup: Workgroup, scheduler: Scheduler, stores: Sequence[Box]) -> None:
        """`stores` are the boxes of the results that TMA stores, whose maps the producer builds."""
        super().__init__(workgroup)
        self.plan, self.scheduler, config = workgroup.plan.specialised, scheduler, workgroup.config
        self.loader = loader_for(workgroup, self.scales)
        self.turns = Turns(workgroup.region("turn_barriers")) if self.plan.takes_turns else None
        self.ring = Ring(
            workgroup.region("stage_barriers"),
            config.stages,
            self.loader.fillers,
            readers=workgroup.plan.mma.threads // WARP,
            sharers=config.cluster_m * config.cluster_n,
            by_lane=self._lanes_read_copies,
        )
        self.maps = Maps.allocate(workgroup, self.loader.boxes(), stores)

    @property
    def _lanes_read_copies(self) -> bool:
        """Whether lanes read metadata that `cp.async` wrote, and so release a stage one by one.

        NVIDIA's racecheck does not credit one lane's release to the rest of its warp.
        """
        plan = self.workgroup.plan
        return plan.staged.is_sparse and plan.config.loader == "copy" and not plan.mma.has_issuer

    def run(self, consume: Callable[[], None]) -> None:
        warp, second = self.workgroup.wave, self.workgroup.config.producers > 1
        is_producer = warp - 4 >= 4 * self.plan.warpgroups if second else warp < 4
        branch(is_producer, self._produce, partial(self._consume, consume))
        if self.ring.sharers > 1:
            # Its neighbours may still signal this workgroup's barriers.
            nvidia.arrive_cluster()
            nvidia.wait_cluster()

    def _initialise_barriers(self) -> None:
        self.ring.initialise()
        if self.turns:
            self.turns.initialise()
        self.maps.initialise()
        self.loader.initialise(self.scheduler, self.ring)
        self.scheduler.initialise()
        nvvm.fence_mbarrier_init()

    def _claim_registers(self, count: int, at_equal: str = "decrease") -> None:
        """Set this warpgroup's register count, if the roles trade registers."""
        at_launch = self.plan.registers_at_launch
        action = "increase" if count > at_launch else "decrease" if count < at_launch else at_equal
        if self.plan.trades_registers:
            nvvm.setmaxregister(count, nvvm.SetMaxRegisterAction[action])

    def _produce(self) -> None:
        self._claim_registers(self.plan.loader.own_registers)
        with Start(self.workgroup).producer(self._initialise_barriers):
            self.maps.build_for_loads()
        self.maps.build_for_stores()
        if self.plan.waits_late:
            nvidia.wait_for_last_kernel()
        self.loader.produce(self.scheduler, self.ring, self.maps.loads)
        self.scheduler.serve()
        self.maps.unlock()

    def _consume(self, consume: Callable[[], None]) -> None:
        with Start(self.workgroup).consumers():
            if self.plan.waits_late:
                prefetch_weights(self.scheduler)
                nvidia.wait_for_last_kernel()
            self.loader.prime(self.scheduler)
        self._claim_registers(self.plan.owned_registers, at_equal="increase")
        consume()
        self.maps.finish()

    def if_ours(self, work: Work) -> AbstractContextManager[None]:
        warp = self.workgroup.wave
        return when((work.ordinal & 1).equals(warp // 4 - 1) if self.turns else None)

    def start(self, work: Work) -> Val:
        if self.turns:
            self.turns.wait_for(work.ordinal)
        return constant(0, "i1")

    def acquire(self, stage: Stage, held: Val | None = None) -> None:
        position = as_val(stage.position)
        with when(None if held is None else held ^ 1):
            self.ring.wait_until_full(position)
        if self.plan.loader.consumers_fence:
            nvidia.fence_shared_for_async()

    def separate(self, stage: Stage) -> None:
        # This passes at once, but ptxas moves nothing across its branch.
        self.ring.wait_until_full(as_val(stage.position))

    def end_turn(self, stage: Stage, held: Val) -> Val:
        return self.ring.is_full(as_val(stage.position + 1))

    def release(self, stage: Stage) -> None:
        # The stage may be overwritten only after every lane's own reads of it.
        plan = self.workgroup.plan
        if not self.ring.by_lane and (plan.staged.is_sparse or not plan.mma.is_async):
            if not plan.mma.is_async:
                nvidia.fence_shared_for_async()
            nvidia.sync_warp()
        self.ring.release(as_val(stage.position), self.workgroup.lane)

    def finish(self, work: Work) -> None:
        if self.turns:
            self.turns.pass_on(work.ordinal, self.workgroup.lane)
