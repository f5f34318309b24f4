"""Dynamic quantisation as ordinary linalg.

FP8 with f32 scales has the same bits as `fp8_iree.quantize`. The other formats follow
compressed-tensors' rules for activations, with which published checkpoints were evaluated.
"""

import math

from iree.compiler import ir

from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.importing.blocks import saturate
from compiler_plugin.ir import casts, ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.values import Int, Val, apply, ceil_div
from compiler_plugin.spec.formats import (
    ELEMENT_BYTES,
    FLOAT8,
    MINIFLOATS,
    SMALLEST_NORMAL_F32,
    storage_type,
)
from compiler_plugin.spec.tensors import MN, Dim, Indexing, block_along

_FP4 = "f4E2M1FN"


def quantise(
    x: ir.Value, format: str, block: Indexing, scale_type: str, outer: Load | None
) -> list[ir.Value]:
    """Build a matrix's codes, and a scale for each block, which `outer` multiplies if given."""
    amax, own = largest_magnitude(x, block), ir.AffineMap.get_identity(len(block))
    whole, factors = affine_map(MN, "mn"), [] if outer is None else [outer]

    def scale(elements: list[Val]) -> list[Val]:
        return [_scale(format, scale_type, *elements[:-1])]

    def code(elements: list[Val]) -> list[Val]:
        value, divisor, *rest = (element.to("f32") for element in elements[:-1])
        return [encode(apply("arith.divf", value, math.prod(rest, start=divisor)), format)]

    def second_level(axes: str) -> list[tuple[ir.Value, ir.AffineMap]]:
        return [(factor.source, affine_map(factor.index, axes)) for factor in factors]

    inputs = [(amax, own), *second_level("".join(dim.axis for dim in block))]
    (scales,) = tensors.generic(inputs, [(_like(amax, scale_type), own)], scale)
    inputs = [(x, whole), (scales, affine_map(block, "mn")), *second_level("mn")]
    (codes,) = tensors.generic(inputs, [(_like(x, format), whole)], code)
    return [_packed(codes) if format == _FP4 else codes, scales]


def _packed(codes: ir.Value) -> ir.Value:
    """Pack a byte for each four-bit code into a byte for each two. It reads pairs as one i16."""
    rows, columns = tensors.shape_of(codes)
    pairs, whole = tensors.bitcast(codes, [rows, columns // 2], "i16"), affine_map(MN, "mn")

    def byte(elements: list[Val]) -> list[Val]:
        return [(elements[0] | elements[0] >> 4).to("i8")]

    return tensors.generic([(pairs, whole)], [(_like(pairs, _FP4), whole)], byte)[0]


def _scale(format: str, scale_type: str, amax: Val, outer: Val | None = None) -> Val:
    """The scale of a block whose largest magnitude is `amax`."""
    largest = 127.5 if format == "si8" else MINIFLOATS[format].largest
    if scale_type == "f8E8M0FNU":
        # The exponent of `amax`, or the next one from a mantissa of 1.75 on, less the format's own.
        bits, top = amax.bitcast("i32"), math.frexp(largest)[1] - 1
        exponent = apply("arith.maxsi", ((bits + (1 << 21)) >> 23) - top, bits.like(1))
        return (bits >= 0x7F800000).select(0xFF, exponent).to("i8").bitcast(scale_type)
    ratio = apply("arith.divf", amax, amax.like(largest))
    ratio = ratio if outer is None else apply("arith.divf", ratio, outer)
    # The bound keeps a block of zeros from dividing by zero.
    least = SMALLEST_NORMAL_F32 if scale_type == "f32" else FLOAT8[scale_type].smallest_subnormal
    return encode(apply("arith.maximumf", ratio, ratio.like(least)), scale_type)


def encode(value: Val, element: str) -> Val:
    """Round an f32 to an element, as `stored_type` holds it. Those of 8 bits or fewer saturate."""
    if element == "si8":
        above = apply("arith.maxnumf", value, value.like(-128.0))
        within = apply("arith.minnumf", above, value.like(127.0))
        return apply("math.roundeven", within).cast("arith.fptosi", "i8")
    if element == _FP4:
        return casts.encode(value, MINIFLOATS[element])
    return (saturate(value, element) if element in FLOAT8 else value).to(element)


def stored_type(element: str) -> ir.Type:
    """The element type of a layer's tensor. Integers and 4- and 6-bit floats are stored as i8."""
    return ops.type_named(element if element in ELEMENT_BYTES else storage_type(element))


def _like(value: ir.Value, element: str) -> ir.Value:
    return tensors.empty(tensors.shape_of(value), stored_type(element))


def largest_magnitude(x: ir.Value, block: Indexing) -> ir.Value:
    """Build the largest magnitude in each block of a matrix, in f32."""
    sizes = dict(zip("mn", tensors.shape_of(x), strict=True))
    # Each axis has a loop over its blocks, named by its letter, and a loop within a block, named by
    # its capital. A loop that the block shape does not need is left out.
    loops: dict[str, Int] = {}
    for axis, size in sizes.items():
        step = block_along(block, axis)
        if step:
            loops[axis] = ceil_div(size, step)
        if step != 1:
            loops[axis.upper()] = step or size
    padded = [tensors.product([n for name, n in loops.items() if name.lower() == a]) for a in "mn"]
    if any(d.block > 1 and (isinstance(n := sizes[d.axis], Val) or n % d.block) for d in block):
        x = tensors.pad_with_zeros(x, padded)

    def keep_larger(elements: list[Val]) -> list[Val]:
        return [apply("arith.maximumf", apply("math.absf", elements[0].to("f32")), elements[1])]

    kept = [dim.axis for dim in block]
    order = [*kept, *(name for name in loops if name not in kept)]
    start = tensors.zeros([loops[name] for name in kept], ops.type_named("f32"))
    (amax,) = tensors.generic(
        [(tensors.reshape(x, list(loops.values())), affine_map(tuple(map(Dim, loops)), order))],
        [(start, affine_map(tuple(map(Dim, kept)), order))],
        keep_larger,
        reductions=len(order) - len(kept),
    )
    return amax
