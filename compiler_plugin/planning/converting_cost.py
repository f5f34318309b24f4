"""What it costs a Hopper kernel to convert its operands on their way into shared memory."""

from compiler_plugin.planning.hopper_plan import WARP, HopperPlan

# In nanoseconds.
#: For a read to come back, and the stage to be handed over.
_ROUND_TRIP = 700.0
#: For each instruction of a warp that is alone on its scheduler, and of a scheduler that is full.
_LONE_INSTRUCTION, _INSTRUCTION = 1.3, 0.9
#: For each piece of a cache line that a warp asks for. L1 takes this from wgmma's own reads.
_REQUEST = 1.2
_SCHEDULERS = 4


def panel_nanoseconds(plan: HopperPlan, multiplying: float) -> float:
    """For one panel, of which the consumers alone would take `multiplying`."""
    blocks = plan.blocks(plan.team_threads).values()
    instructions = sum(each.instructions for each in blocks)
    turn = (_ROUND_TRIP + instructions * _LONE_INSTRUCTION) / plan.teams
    issuing = instructions * plan.team_threads / WARP / _SCHEDULERS * _INSTRUCTION
    requesting = sum(each.requests for each in blocks) * _REQUEST
    return max(turn, issuing, multiplying * plan.panels + requesting) / plan.panels
