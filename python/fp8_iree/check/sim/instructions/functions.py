"""Mathematical functions, under the names of LLVM, libdevice, OCML and the chips' own ops.

Each is computed in float64 and rounded once, so an approximate instruction comes out too good.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fp8_iree.check.sim.decoder import Decoder, Op, Symbol, decodes
from fp8_iree.check.sim.instructions import permutations
from fp8_iree.check.sim.types import Array, signed

Function = Callable[..., Any]


def _with_signed_zeros(choose: Function, prefer_negative: bool) -> Function:
    """Make a minimum or maximum order 0.0 and -0.0 as the hardware does. numpy takes either."""
    return lambda a, b: np.where(
        a == b, np.where(np.signbit(a) == prefer_negative, a, b), choose(a, b)
    )


_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
    **{name: getattr(np, name) for name in ("fabs", "copysign", "fmod")},
    **{
        name: getattr(np, f"arc{name[1:]}")
        for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
    },
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("fmin", "minnum", "minimumnum"), _with_signed_zeros(np.fmin, True)),
    **dict.fromkeys(("fmax", "maxnum", "maximumnum"), _with_signed_zeros(np.fmax, False)),
    **dict.fromkeys(("rsqrt", "rsq"), lambda a: 1 / np.sqrt(a)),
    **dict.fromkeys(("roundeven", "nearbyint"), np.rint),
    **dict.fromkeys(("pow", "powi", "pown"), np.power),
    "minimum": _with_signed_zeros(np.minimum, True),
    "maximum": _with_signed_zeros(np.maximum, False),
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "round": lambda a: np.trunc(a + np.copysign(0.5, a)),
    "rcp": np.reciprocal,
    "fdivide": np.divide,
    "ldexp": lambda a, n: a * np.exp2(n),
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finite": np.isfinite,
}

_INSTRUCTIONS = {
    **{f"rocdl.{name}": name for name in ("exp", "exp2", "rcp", "rsq", "sqrt", "tanh")},
    "rocdl.log": "log2",
    "nvvm.ex2": "exp2",
    "nvvm.log2": "log2",
    "nvvm.rsqrt": "rsqrt",
    "nvvm.rcp.approx.ftz.f": "rcp",
}

# Patterns for a function's spellings, each of which captures the function's plain name.
_SPELLINGS = (
    r"__nv_(?:fast_)?(\w+?)",
    r"__nv_(?:fast_)?(\w+)f",
    r"__ocml_(\w+)_f\d+",
    r"llvm\.intr\.(\w+)",
    r"llvm\.(?:nvvm|amdgcn)\.(\w+)(?:\.approx|\.ftz|\.f\d*)*",
)
_SYNONYMS = {"ex2": "exp2", "lg2": "log2", "div": "fdivide"}


def _find(name: str) -> Function | None:
    matches = (re.fullmatch(spelling, name) for spelling in _SPELLINGS)
    stems = [_SYNONYMS.get(found[1], found[1]) for found in matches if found]
    known = [stem for stem in (_INSTRUCTIONS.get(name), *stems) if stem in _FUNCTIONS]
    return _FUNCTIONS[known[0]] if known and name != "llvm.amdgcn.log" else None


@decodes("llvm.call", "llvm.call_intrinsic", *_INSTRUCTIONS)
@decodes(*(f"llvm.intr.{name}" for name in _FUNCTIONS))
def _call(decoder: Decoder, op: Op) -> Symbol:
    attributes = op.raw.attributes
    name = next(
        (attributes[key].value for key in ("callee", "intrin") if key in attributes), op.name
    )
    if name in permutations.INTRINSICS:
        return decoder.compute(permutations.INTRINSICS[name], *op.operands)
    function: Any = _find(name)
    op.require(function, f"the function {name}")
    dtype, flushes = op.type.dtype, op.has("ftz") or ".ftz" in name
    # AMD's transcendental instructions have no subnormals in f32.
    flushes |= name.startswith(("rocdl.", "llvm.amdgcn.")) and dtype == np.float32

    def widen(value: Array) -> Array:
        wide = (signed(value) if value.dtype.kind == "u" else value).astype(np.float64)
        return _flush(wide) if flushes else wide

    def call(*values: Array) -> Array:
        result = function(*map(widen, values))
        return np.asarray(_flush(result) if flushes else result).astype(dtype)

    return decoder.compute(call, *op.operands)


def _flush(value: Array) -> Array:
    return np.where(np.abs(value) < np.finfo(np.float32).tiny, np.copysign(0, value), value)
