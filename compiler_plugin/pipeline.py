"""The stages from a user's program to MLIR that stock `iree-compile` finishes."""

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

PIPELINE: tuple[type[Pass], ...] = (
    # What to compute.
    Import,
    ExpandNarrow,
    Normalise,
    ExpandMath,
    Raise,
    SplitHalves,
    RaiseQuantisation,
    CheckValues,
    FuseEpilogue,
    CheckSizes,
    # How to compute it.
    Align,
    Repack,
    Merge,
    Select,
    Describe,
    # The kernels; or on a CPU, plain linalg.
    LowerToLinalg,
    Saturate,
    Streamline,
    Tile,
    Vectorize,
    LowerContract,
    LowerMath,
    # What IREE needs.
    ExpandBlocks,
    LowerCasts,
    KeepNans,
    StoreAsBytes,
    Export,
    KeepArguments,
)

#: These run on a CPU's executables, once IREE has lowered them to the LLVM dialect.
CPU_EXECUTABLES: tuple[type[Pass], ...] = (KeepSubnormals,)

#: Stock `iree-compile`'s hook sees one dispatch, and so takes the stages that need no more.
_FOR_WHOLE_PROGRAMS = (
    Import,
    SplitHalves,
    RaiseQuantisation,
    CheckValues,
    Align,
    Merge,
    Describe,
    ExpandBlocks,
    StoreAsBytes,
    Export,
    KeepArguments,
)
PLANNING_A_DISPATCH, BUILDING_A_DISPATCH = (
    tuple(stage for stage in part if stage not in _FOR_WHOLE_PROGRAMS)
    for part in (PIPELINE[: PIPELINE.index(Describe)], PIPELINE[PIPELINE.index(Describe) :])
)
