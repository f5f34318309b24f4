"""Evaluates the arith and math dialects, on whole arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fp8_iree.check.reference import codes, estimates
from fp8_iree.check.reference.estimates import Array, Estimate, at_corners, is_float, unsigned, wrap
from fp8_iree.check.reference.syntax import Op
from fp8_iree.runtime.dtypes import NUMPY_TYPES

Function = Callable[..., Any]

FLOAT_CASTS = ("arith.extf", "arith.truncf", "arith.convertf")

#: The float ops that are correctly rounded on every target.
_FLOAT: dict[str, Function] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "negf": np.negative,
    "remf": np.fmod,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "fma": lambda a, b, c: a * b + c,
    "clampf": np.clip,
    "absf": np.abs,
    "copysign": np.copysign,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "roundeven": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}

#: The ops that compilers approximate to within `_APPROXIMATION` of the result.
_RELATIVE: dict[str, Function] = {
    "divf": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "powf": np.power,
    "fpowi": np.power,
    **{name: getattr(np, name) for name in ("sqrt", "cbrt", "exp", "exp2", "cosh")},
}
#: The ops that compilers approximate to within `_APPROXIMATION` of the result or of 1, whichever is
#: larger.
_ABSOLUTE: dict[str, Function] = {
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    **{name: getattr(np, name) for name in ("tanh", "sinh", "sin", "cos", "tan", "expm1")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2")},
}
_APPROXIMATION = 2.0**-18

_SIGNED: dict[str, Function] = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "floordivsi": np.floor_divide,
    "ceildivsi": lambda a, b: -(-a // b),
    "remsi": np.fmod,
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "absi": np.abs,
    **dict.fromkeys(("extsi", "trunci", "index_cast", "sitofp"), np.asarray),
    **dict.fromkeys(("fptosi", "fptoui"), np.trunc),
}
_UNSIGNED: dict[str, Function] = {
    "divui": np.floor_divide,
    "ceildivui": lambda a, b: (a + b - 1) // b,
    "remui": np.remainder,
    "maxui": np.maximum,
    "minui": np.minimum,
    "shrui": np.right_shift,
    **dict.fromkeys(("extui", "index_castui", "uitofp"), np.asarray),
}
_OTHER: dict[str, Function] = {
    "select": np.where,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    **dict.fromkeys(("extf", "truncf", "convertf"), np.asarray),
}

# In the order of MLIR's predicates.
_CMPI = ("eq", "ne", "lt", "le", "gt", "ge", "lt", "le", "gt", "ge")
_FIRST_UNSIGNED_CMPI = 6
_CMPF = ("", "eq", "gt", "ge", "lt", "le", "lt gt", "lt eq gt")


def apply(op: Op, operands: Sequence[Estimate]) -> Estimate:
    name, element = op.name.partition(".")[2], op.elements[0]
    if not all(type in NUMPY_TYPES or type.startswith("i") for type in (*op.given, element)):
        raise op.unsupported(f"{op.name} on {', '.join({*op.given, element})}")
    if op.attributes.get("roundingmode"):
        raise op.unsupported(f"{op.name} that does not round to nearest, ties to even")
    if name.startswith("scaling_"):
        return _scaled(op, *operands)
    function = _product_and_quotient(op) if op.name == "fp8.scale" else _function(op, name)
    if not is_float(element):
        return at_corners(lambda *arrays: wrap(np.asarray(function(*arrays)), element), operands)
    result = at_corners(lambda *arrays: np.asarray(function(*arrays), np.float64), operands)
    is_even = name == "absf" or (name == "mulf" and op.operands[0] == op.operands[1])
    if is_even and not result.is_exact:
        spans_zero = (operands[0].low < 0) & (operands[0].high > 0)
        result = Estimate(result.value, np.where(spans_zero, 0.0, result.low), result.high)
    if name in _RELATIVE or name in _ABSOLUTE:
        result = _approximated(result, least_size=float(name in _ABSOLUTE))
    return estimates.rounded(result, element, is_cast=op.name in FLOAT_CASTS)


def _approximated(result: Estimate, least_size: float) -> Estimate:
    """Widen each end by a share of its own size, so that a positive range stays positive."""
    below, above = (
        np.where(np.isfinite(end), np.maximum(np.abs(end), least_size) * _APPROXIMATION, 0.0)
        for end in (result.low, result.high)
    )
    return Estimate(result.value, result.low - below, result.high + above)


def _scaled(op: Op, value: Estimate, scale: Estimate) -> Estimate:
    """Evaluate `scaling_extf` or `scaling_truncf`.

    Only the exponent of a scale wider than 8 bits counts.
    """
    if estimates.width(op.given[1]) > 8:
        scale = scale.map(lambda x: codes.decoded(codes.encoded(x, "f32") >> 23, "f8E8M0FNU"))
    if op.name == "arith.scaling_extf":
        scale = estimates.rounded(scale, "f32")
    result = at_corners(
        np.multiply if op.name == "arith.scaling_extf" else np.divide, [value, scale]
    )
    return estimates.rounded(estimates.rounded(result, "f32"), op.elements[0], is_cast=True)


def _product_and_quotient(op: Op) -> Function:
    """`fp8.scale`, whose last `divisors` operands divide."""
    count = len(op.given) - op.attributes.get("divisors", 0)
    return lambda *arrays: math.prod(arrays[:count]) / math.prod(arrays[count:])


def constant(attribute: Any, element: str, op: Op) -> Estimate:
    if isinstance(attribute, str):
        raise op.unsupported(f"the constant {attribute[:40]}")
    if not isinstance(attribute, dict):
        return Estimate.of(attribute, element)
    shape = attribute["shape"]
    data = np.frombuffer(bytes.fromhex(attribute["hex"]), NUMPY_TYPES[attribute["element"]])
    if data.size not in (1, math.prod(shape)):
        raise op.unsupported("a constant whose data is not in the file")
    return Estimate.of(
        np.broadcast_to(data[0], shape) if data.size == 1 else data.reshape(shape), element
    )


def _function(op: Op, name: str) -> Function:
    def on_unsigned(function: Function) -> Function:
        return lambda *arrays: function(*(unsigned(array, op.given[0]) for array in arrays))

    if name == "bitcast":
        return partial(codes.bitcast, source=op.given[0], target=op.elements[0])
    if name == "cmpf":
        return partial(_compare_floats, op.attributes["predicate"])
    if name == "cmpi":
        compare: Function = getattr(operator, _CMPI[op.attributes["predicate"]])
        is_signed = op.attributes["predicate"] < _FIRST_UNSIGNED_CMPI
        return compare if is_signed else on_unsigned(compare)
    if name in _UNSIGNED:
        return on_unsigned(_UNSIGNED[name])
    for table in (_FLOAT, _RELATIVE, _ABSOLUTE, _SIGNED, _OTHER):
        if name in table:
            return table[name]
    raise op.unsupported()


def _compare_floats(predicate: int, left: Array, right: Array) -> Array:
    """Evaluate `cmpf`.

    Predicates 0 to 7 are false for a NaN. Those from 8 repeat 1 to 6, 0 and 7, and are true for
    one.
    """
    ordered = predicate if predicate < 8 else (1, 2, 3, 4, 5, 6, 0, 7)[predicate - 8]
    holds: Array = (np.isnan(left) | np.isnan(right)) & (predicate >= 8)
    for relation in _CMPF[ordered].split():
        holds = holds | getattr(operator, relation)(left, right)
    return holds
