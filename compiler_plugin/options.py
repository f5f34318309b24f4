"""Everything besides the program that decides what the compiler produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from compiler_plugin.extensions import Extension
from compiler_plugin.flags import Flags
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Target

Accumulate = Literal["precise", "fast"]


@dataclass(frozen=True)
class Options:
    """The options of one compilation.

    Each pass takes the fields that it names. The `repr` is part of the compile cache's key.
    """

    target: Target
    accumulate: Accumulate = "precise"
    #: Choose only kernels in which a row's result does not depend on M.
    batch_invariant: bool = False
    #: Use this kernel for every matmul, in place of the cost model's choice.
    config: KernelConfig | None = None
    #: The configurations that tuning measured as fastest, by `Problem.key`.
    tuned: Mapping[str, KernelConfig] = field(default_factory=dict)
    #: Let IREE form the dispatches, and put a kernel in the place of each, as the hook does. No
    #: kernel may then take a second dispatch.
    single_dispatch: bool = False
    #: Allow an operand to be transposed or padded before its matmul. Without this, each matmul is a
    #: single dispatch.
    repack: bool = True
    #: The numbers of the E4M3FN arguments that are sure to hold no negative zero and no NaN. Their
    #: bytes are then E4M3FNUZ too.
    portable_arguments: tuple[int, ...] = ()
    #: The user's flags for `iree-compile`. Our stages honour those that bear on them.
    iree_flags: Flags = field(default_factory=Flags)
    #: The passes that other packages add to the pipeline.
    passes: tuple[Extension, ...] = ()
