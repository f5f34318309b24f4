"""The stages from a user's program to MLIR that stock `iree-compile` finishes."""

import pkgutil
from collections.abc import Sequence

from iree.compiler import ir

from compiler_plugin import progress
from compiler_plugin.errors import CompileError
from compiler_plugin.extensions import Extension
from compiler_plugin.inspection import Inspector
from compiler_plugin.options import Options
from compiler_plugin.passes.align import Align
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.check_sizes import CheckSizes
from compiler_plugin.passes.check_values import CheckValues
from compiler_plugin.passes.convert_types import ConvertTypes
from compiler_plugin.passes.describe import Describe
from compiler_plugin.passes.expand_blocks import ExpandBlocks
from compiler_plugin.passes.expand_math import ExpandMath
from compiler_plugin.passes.expand_narrow import ExpandNarrow
from compiler_plugin.passes.export import Export
from compiler_plugin.passes.fuse_epilogue import FuseEpilogue
from compiler_plugin.passes.fuse_gathers import FuseGathers
from compiler_plugin.passes.fuse_norms import FuseNorms
from compiler_plugin.passes.fuse_rotations import FuseRotations
from compiler_plugin.passes.import_models import Import
from compiler_plugin.passes.keep_arguments import KeepArguments
from compiler_plugin.passes.keep_instructions import KeepInstructions
from compiler_plugin.passes.keep_nans import KeepNans
from compiler_plugin.passes.keep_subnormals import KeepSubnormals
from compiler_plugin.passes.lay_out_heads import LayOutHeads
from compiler_plugin.passes.lower_casts import LowerCasts
from compiler_plugin.passes.lower_contract import LowerContract
from compiler_plugin.passes.lower_math import LowerMath
from compiler_plugin.passes.lower_to_linalg import LowerToLinalg
from compiler_plugin.passes.merge import Merge
from compiler_plugin.passes.move_zero_points import MoveZeroPoints
from compiler_plugin.passes.normalise import Normalise
from compiler_plugin.passes.raise_attention import RaiseAttention
from compiler_plugin.passes.raise_matmuls import Raise
from compiler_plugin.passes.raise_quantisation import RaiseQuantisation
from compiler_plugin.passes.read_swizzled import ReadSwizzled
from compiler_plugin.passes.recode import Recode
from compiler_plugin.passes.repack import Repack
from compiler_plugin.passes.restore import Restore
from compiler_plugin.passes.saturate import Saturate
from compiler_plugin.passes.select import Select
from compiler_plugin.passes.set_aside import SetAside
from compiler_plugin.passes.share_launches import ShareLaunches
from compiler_plugin.passes.specialise import Specialise
from compiler_plugin.passes.split_halves import SplitHalves
from compiler_plugin.passes.store_as_bytes import StoreAsBytes
from compiler_plugin.passes.streamline import Streamline
from compiler_plugin.passes.tile import Tile
from compiler_plugin.passes.vectorize import Vectorize
from compiler_plugin.targets import Gpu

Pipeline = tuple[type[Pass], ...]

GPU: Pipeline = (
    # What to compute.
    Import, ConvertTypes, SetAside, ExpandNarrow, Normalise, ExpandMath, RaiseAttention, Raise,
    SplitHalves, RaiseQuantisation, FuseNorms, CheckValues, FuseEpilogue, FuseRotations, CheckSizes,
    KeepInstructions,
    # How to compute it.
    LayOutHeads, ReadSwizzled, Align, Recode, MoveZeroPoints, Repack, FuseGathers, Merge, Select,
    ShareLaunches, Describe, Specialise,
    # The kernels.
    Saturate, Streamline, Tile, Vectorize, LowerContract, LowerMath,
    # What IREE needs.
    ExpandBlocks, LowerCasts, KeepNans, StoreAsBytes, Restore, Export, KeepArguments,
)  # fmt: skip

CPU: Pipeline = (
    # What to compute.
    Import, ConvertTypes, SetAside, ExpandNarrow, Normalise, ExpandMath, RaiseAttention, Raise,
    CheckValues, FuseEpilogue, CheckSizes, Describe, Specialise,
    # Plain linalg again, in a form that IREE runs well.
    LowerToLinalg,
    # What IREE needs.
    ExpandBlocks, LowerCasts, KeepNans, StoreAsBytes, Restore, Export, KeepArguments,
)  # fmt: skip

#: The passes for a program whose dispatches IREE forms, to give them kernels one at a time. This is
#: for devices of several kinds, since only IREE knows which of them an op will run on.
BY_DISPATCH: Pipeline = (Import, ConvertTypes, LowerToLinalg, Describe, Export, KeepArguments)

#: The passes that run on a CPU's executables, once IREE has lowered them to the LLVM dialect.
CPU_EXECUTABLES: Pipeline = (KeepSubnormals,)

#: The passes of the hook in stock `iree-compile`. The hook sees one dispatch, so none of them adds
#: or merges dispatches. It may give the dispatch back to IREE after either of the first two parts.
HOOK: tuple[Pipeline, Pipeline, Pipeline] = (
    (ExpandNarrow, Normalise, ExpandMath, Raise, RaiseQuantisation, FuseEpilogue, CheckSizes),
    (MoveZeroPoints, Repack, Select),
    (Saturate, Streamline, Tile, Vectorize, LowerContract, LowerMath, LowerCasts, KeepNans),
)


BUILT_IN: Pipeline = tuple(dict.fromkeys(GPU + CPU + CPU_EXECUTABLES))


def stages(options: Options) -> Pipeline:
    """The pipeline for these options, with the passes that other packages add."""
    whole = GPU if isinstance(options.target, Gpu) else CPU
    return extended(BY_DISPATCH if options.single_dispatch else whole, options.passes)


def extended(pipeline: Pipeline, extensions: Sequence[Extension]) -> Pipeline:
    """Put each extension beside the stage that it names, if the pipeline has that stage."""
    added = load(extensions)

    def around(stage: type[Pass]) -> list[type[Pass]]:
        earlier = [one for new in added if new.before == stage.name for one in around(new)]
        later = [one for new in added if new.after == stage.name for one in around(new)]
        return [*earlier, stage, *later]

    return tuple(placed for stage in pipeline for placed in around(stage))


def load(extensions: Sequence[Extension]) -> Pipeline:
    """Import other packages' passes, and check their names and places."""
    known = {stage.name: stage for stage in BUILT_IN}
    for extension in extensions:
        reference = extension.reference
        extension.forget_older_import()
        try:
            stage = pkgutil.resolve_name(reference)
        except Exception as error:
            raise CompileError(f"cannot import the pass {reference}: {error!r}") from None
        if not (isinstance(stage, type) and issubclass(stage, Pass) and hasattr(stage, "name")):
            raise CompileError(f"{reference} must be a subclass of fp8_iree.Pass with a name")
        if stage.name in known:
            raise CompileError(f"{reference} is named '{stage.name}', as another stage already is")
        if (stage.before is None) == (stage.after is None):
            raise CompileError(f"{reference} must set one of 'before' and 'after' to a stage")
        if (place := stage.before or stage.after) not in known:
            raise CompileError(
                f"{reference} names the unknown stage '{place}'; the stages are {', '.join(known)}"
            )
        known[stage.name] = stage
    return tuple(known.values())[len(BUILT_IN) :]


def between(pipeline: Pipeline, done: str | None, last: str | None) -> Pipeline:
    """The stages that follow the one named `done`, up to and including the one named `last`."""
    names = [stage.name for stage in pipeline]
    for name in filter(None, (done, last)):
        if name not in names:
            raise CompileError(
                f"unknown stage '{name}'; the stages for this target are {', '.join(names)}"
            )
    return pipeline[names.index(done) + 1 if done else 0 : names.index(last) + 1 if last else None]


def run_passes(
    module: ir.Operation, passes: Sequence[type[Pass]], options: Options, stem: str = "module"
) -> None:
    """Run passes in order. `stem` starts the name of any file that the flags have them write."""
    inspector = Inspector(options.iree_flags, stem)
    try:
        for stage in passes:
            progress.enter(stage.name)
            inspector.run(stage.configured(options), module)
    finally:
        inspector.report_times()
