"""What it costs a producer to convert its operands on their way into shared memory."""

from compiler_plugin.planning.parts.loaders import ConvertingLoaderPlan
from compiler_plugin.planning.parts.mma import WARP
from compiler_plugin.planning.plan import GemmPlan

# In nanoseconds.
#: The nanoseconds for a read to come back, and for its stage to be handed over.
_ROUND_TRIP = 700.0
#: The nanoseconds for an instruction of a warp that is alone on its scheduler, and for one of a
#: full scheduler.
_LONE_INSTRUCTION, _INSTRUCTION = 1.3, 1.05
#: The nanoseconds for each piece of a cache line that a warp asks for: those that wgmma loses, and
#: those that the producers lose.
_REQUEST_BESIDE, _REQUEST = 1.2, 0.9
#: The share of the other times that does not hide behind the longest.
_EXPOSED = 0.02
_SCHEDULERS = 4


def panel_nanoseconds(plan: GemmPlan, multiplying: float) -> float:
    """The nanoseconds for one panel, of which the consumers alone would take `multiplying`."""
    loader = plan.specialised.loader
    assert isinstance(loader, ConvertingLoaderPlan)
    blocks = loader.blocks.values()
    instructions = sum(operand.instructions for operand in blocks)
    team = (_ROUND_TRIP + instructions * _LONE_INSTRUCTION) / loader.teams
    each_one = _LONE_INSTRUCTION if plan.config.producers == 1 else _INSTRUCTION
    issuing = instructions * loader.team_threads / WARP / _SCHEDULERS * each_one
    requests = sum(operand.requests for operand in blocks)
    consuming = multiplying * plan.stage.panels + requests * _REQUEST_BESIDE
    times = team, issuing + requests * _REQUEST, consuming
    return (max(times) + _EXPOSED * (sum(times) - max(times))) / plan.stage.panels
