"""The flags with which stock `iree-compile` compiles for a target with the hook."""

import shlex
from collections.abc import Sequence

from iree.compiler import ir

from compiler_plugin.targets import Gpu, Target, iree_attributes

_FUSE_THROUGH_RESHAPES = (
    "--iree-opt-generalize-matmul",
    "--iree-dispatch-creation-enable-aggressive-reshape-movement",
)


def iree_flags(target: Target, command: Sequence[str]) -> list[str]:
    """The flags for a target. `command` runs the hook, and starts with an absolute path."""
    with ir.Context():
        (device,) = map(str, iree_attributes.device_targets(target))
    return [
        f"--iree-hal-target-device={device}",
        # A kernel reads tensors from memory, so constants must not be folded into its dispatch.
        "--iree-flow-inline-constants-max-byte-length=0",
        # Without these, a dequantisation behind a reshape does not join the matmul's dispatch.
        *(_FUSE_THROUGH_RESHAPES if isinstance(target, Gpu) else ()),
        # With threads, IREE loses some of the hook's warnings.
        "--mlir-disable-threading",
        # IREE takes only the bare name of a program on PATH.
        f"--iree-hal-preprocess-executables-with=env {shlex.join(command)}",
    ]
