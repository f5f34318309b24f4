"""Passes that plant a fault, which the drawn chains must find."""

from dataclasses import dataclass
from unittest import mock

import fp8_iree
from compiler_plugin.gpu.teams import Team
from compiler_plugin.ir import ops
from compiler_plugin.passes.tile import Tile
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class SwapFusedOperands(fp8_iree.Pass):
    """Exchange the operands of each division that has been fused into an epilogue."""

    name = "swap-fused-operands"
    after = "fuse-epilogue"

    def run(self, module):
        for matmul in ops.walk(module, "fp8.scaled_matmul"):
            for op in ops.walk(matmul, "arith.divf"):
                op.operands[0], op.operands[1] = op.operands[1], op.operands[0]


@dataclass(frozen=True)
class ForgetALane(fp8_iree.Pass):
    """Build the kernels with reductions that leave out their first exchange between lanes."""

    name = "forget-a-lane"
    before = "tile"
    target: Gpu

    def run(self, module):
        whole = Team._in_wave

        def faulty(team, op, value, bits):
            return whole(team, op, value, bits[1:])

        with mock.patch.object(Team, "_in_wave", faulty):
            Tile(self.target).run(module)
