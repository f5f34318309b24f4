"""Has `iree-compile` finish a lowered module, and pauses it where passes of ours remain."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from iree.compiler import ir

from compiler_plugin import pipeline
from compiler_plugin.backend import (
    FOR_THE_CPU,
    FORM_DISPATCHES,
    PHASES,
    SERIAL_REDUCTIONS,
    IreeError,
    iree_compile_mapped,
)
from compiler_plugin.flags import PREPROCESSING_SCRIPT, Flags
from compiler_plugin.hook.dispatches import LowerDispatches
from compiler_plugin.hook.flags import SCRIPT
from compiler_plugin.inspection import LISTING_PASSES, listed_passes
from compiler_plugin.mapped import Data, pieces, written
from compiler_plugin.options import Options
from compiler_plugin.parsing import new_context
from compiler_plugin.passes.convert_types import CONVERSIONS
from compiler_plugin.pipeline import CPU_EXECUTABLES, Pipeline, run_passes
from compiler_plugin.targets.devices import known_to_iree

#: The flags that change how IREE writes a module. They would spoil the one at which it pauses.
_WRITING = (
    *("emit-mlir-bytecode*", "mlir-elide-*", "mlir-pretty-debuginfo"),
    *("mlir-print-skip-regions", "mlir-print-value-users"),
)
#: Begins the section that ends MLIR's text form, and that holds the weights.
_RESOURCES = b"\n{-#"


def left_to_iree(options: Options, dump_to: Path | None) -> Flags:
    """The user's flags, without the conversions that our stages made or those stages' names."""
    flags = known_to_iree(options.iree_flags).without("iree-input-type")
    flags += [f"--iree-input-{name}=false" for name in CONVERSIONS if flags.only(f"*{name}")]
    if flags.value("compile-from") not in PHASES:
        flags = flags.without("compile-from")
    ours = {stage.name for stage in pipeline.BUILT_IN + pipeline.load(options.passes)}
    for flag in LISTING_PASSES:
        theirs = [stage for stage in listed_passes(flags, flag) if stage not in ours]
        flags = flags.without(flag) + [f"--{flag}={stage}" for stage in theirs]
    if dump_to:
        kinds = "binaries", "intermediates"
        flags += [f"--iree-hal-dump-executable-{kind}-to={dump_to}" for kind in kinds]
    return flags


def for_gpu(program: Data, options: Options, flags: Flags, has_slow_matmul: bool) -> Data:
    """Finish the pipeline's output for a GPU. IREE may fail to tile a matmul that we left to it."""
    try:
        return _finish(program, options, flags)
    except IreeError:
        if not has_slow_matmul:
            raise
        return _finish(program, options, flags + SERIAL_REDUCTIONS)


def for_cpu(program: Data, options: Options, *flags: str) -> Data:
    """Finish the pipeline's output for a CPU."""
    pause = "executable-targets", pipeline.extended(CPU_EXECUTABLES, options.passes)
    return _finish(program, options, Flags(FOR_THE_CPU) + flags, [pause])


def by_dispatch(program: Data, options: Options, flags: Flags) -> Data:
    """Have IREE form the dispatches, and give them kernels as the hook does."""
    script = f"--{PREPROCESSING_SCRIPT}={SCRIPT}"
    # IREE would evaluate constants with casts of its own.
    ours = (
        script,
        *FORM_DISPATCHES,
        "--iree-opt-const-eval=false",
        "--iree-input-demote-f64-to-f32=false",
    )
    pauses: list[tuple[str, Pipeline]] = [
        ("executable-sources", (LowerDispatches,)),
        ("executable-targets", pipeline.extended(CPU_EXECUTABLES, options.passes)),
    ]
    return _finish(program, options, Flags(ours) + flags, pauses)


def _finish(
    program: Data, options: Options, flags: Flags, pauses: Sequence[tuple[str, Pipeline]] = ()
) -> Data:
    """Have IREE finish a module. After each phase in `pauses`, it stops for our passes."""
    shows_output = bool(options.iree_flags)
    first, last = flags.value("compile-from") or "start", flags.value("compile-to") or "end"
    # The other models lower executables in one step, which has no phases.
    has_phases = (flags.value("iree-execution-model") or "async").startswith("async")
    for phase, passes in pauses if has_phases and not flags.only("compile-mode") else ():
        if PHASES.index(first) < PHASES.index(phase) <= PHASES.index(last):
            # As text, since bytecode loses the resources that IREE has packed into attributes.
            pause = *flags.without(*_WRITING), f"--compile-to={phase}", "--mlir-print-debuginfo"
            paused = iree_compile_mapped(program, *pause, shows_output=shows_output)
            program = _after(passes, paused, options, phase)
            if phase == last:
                return program
            flags += [f"--compile-from={phase}"]
    return iree_compile_mapped(program, *flags, shows_output=shows_output)


def _after(passes: Pipeline, text: Data, options: Options, phase: str) -> Data:
    """A module's text after some passes, which do not see its weights."""
    end = found if (found := text.find(_RESOURCES)) >= 0 else len(text)
    with new_context():
        module = ir.Module.parse(text[:end]).operation
        run_passes(module, passes, options, phase)
        code = module.get_asm(binary=True, enable_debug_info=True).partition(_RESOURCES)[0]
    return written(lambda file: file.writelines(chain([code], pieces(text, end))))
