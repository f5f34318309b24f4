"""The counts of instructions, bank conflicts and memory traffic of a simulated launch."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Statistics:
    kernel: str
    workgroups: int
    #: How often a wave executed each op of the LLVM-dialect kernel, by the op's name.
    instructions: Counter[str] = field(default_factory=Counter)
    #: Cycles lost in shared memory, by the name of the op that lost them.
    bank_conflicts: Counter[str] = field(default_factory=Counter)
    #: The bytes that the lanes and the copies asked for. No cache is modelled.
    global_bytes_read: int = 0
    global_bytes_written: int = 0
