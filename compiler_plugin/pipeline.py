"""The stages from a user's program to MLIR that stock `iree-compile` finishes."""

from compiler_plugin.errors import CompileError
from compiler_plugin.passes.align import Align
from compiler_plugin.passes.base import Pass
from compiler_plugin.passes.check_sizes import CheckSizes
from compiler_plugin.passes.check_values import CheckValues
from compiler_plugin.passes.describe import Describe
from compiler_plugin.passes.expand_blocks import ExpandBlocks
from compiler_plugin.passes.expand_math import ExpandMath
from compiler_plugin.passes.expand_narrow import ExpandNarrow
from compiler_plugin.passes.export import Export
from compiler_plugin.passes.fuse_epilogue import FuseEpilogue
from compiler_plugin.passes.import_models import Import
from compiler_plugin.passes.keep_arguments import KeepArguments
from compiler_plugin.passes.keep_nans import KeepNans
from compiler_plugin.passes.keep_subnormals import KeepSubnormals
from compiler_plugin.passes.lower_casts import LowerCasts
from compiler_plugin.passes.lower_contract import LowerContract
from compiler_plugin.passes.lower_math import LowerMath
from compiler_plugin.passes.lower_to_linalg import LowerToLinalg
from compiler_plugin.passes.merge import Merge
from compiler_plugin.passes.normalise import Normalise
from compiler_plugin.passes.raise_matmuls import Raise
from compiler_plugin.passes.raise_quantisation import RaiseQuantisation
from compiler_plugin.passes.repack import Repack
from compiler_plugin.passes.saturate import Saturate
from compiler_plugin.passes.select import Select
from compiler_plugin.passes.split_halves import SplitHalves
from compiler_plugin.passes.store_as_bytes import StoreAsBytes
from compiler_plugin.passes.streamline import Streamline
from compiler_plugin.passes.tile import Tile
from compiler_plugin.passes.vectorize import Vectorize
from compiler_plugin.targets import Gpu, Target

Pipeline = tuple[type[Pass], ...]

GPU: Pipeline = (
    # What to compute.
    Import, ExpandNarrow, Normalise, ExpandMath, Raise, SplitHalves, RaiseQuantisation, CheckValues,
    FuseEpilogue, CheckSizes,
    # How to compute it.
    Align, Repack, Merge, Select, Describe,
    # The kernels.
    Saturate, Streamline, Tile, Vectorize, LowerContract, LowerMath,
    # What IREE needs.
    ExpandBlocks, LowerCasts, KeepNans, StoreAsBytes, Export, KeepArguments,
)  # fmt: skip

CPU: Pipeline = (
    # What to compute.
    Import, ExpandNarrow, Normalise, ExpandMath, Raise, CheckValues, FuseEpilogue, CheckSizes,
    Describe,
    # Plain linalg again, in a form that IREE runs well.
    LowerToLinalg,
    # What IREE needs.
    ExpandBlocks, LowerCasts, KeepNans, StoreAsBytes, Export, KeepArguments,
)  # fmt: skip

#: The passes that run on a CPU's executables, once IREE has lowered them to the LLVM dialect.
CPU_EXECUTABLES: Pipeline = (KeepSubnormals,)

#: The passes of the hook in stock `iree-compile`. The hook sees one dispatch, so none of them adds
#: or merges dispatches. It may give the dispatch back to IREE after either of the first two parts.
HOOK: tuple[Pipeline, Pipeline, Pipeline] = (
    (ExpandNarrow, Normalise, ExpandMath, Raise, FuseEpilogue, CheckSizes),
    (Repack, Select),
    (Saturate, Streamline, Tile, Vectorize, LowerContract, LowerMath, LowerCasts, KeepNans),
)


def stages(target: Target, stop_after: str | None = None) -> Pipeline:
    """The target's pipeline, or its passes up to and including the one named `stop_after`."""
    passes = GPU if isinstance(target, Gpu) else CPU
    names = [stage.name for stage in passes]
    if stop_after is not None and stop_after not in names:
        known = ", ".join(names)
        raise CompileError(
            f"unknown stage '{stop_after}'; the stages for {target.name} are {known}"
        )
    return passes if stop_after is None else passes[: names.index(stop_after) + 1]
