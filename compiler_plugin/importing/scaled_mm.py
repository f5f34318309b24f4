"""`torch._scaled_mm` and its v2 as linalg, in a form that `raise` recognises."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import reduce
from operator import or_

from iree.compiler import ir

from compiler_plugin.dialects.scaled_matmul import FAST_MARK
from compiler_plugin.importing import blocks, mx_scales, torch_values
from compiler_plugin.importing.blocks import Blocked, Step
from compiler_plugin.ir import ops, packing, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.values import Int, Val, apply, ceil_div
from compiler_plugin.spec.formats import FLOAT8
from compiler_plugin.targets import Target

_M, _N, _K = range(3)
_BLOCK = 128


class Recipe(IntEnum):
    """PyTorch's `ScalingType`."""

    TENSOR = 0
    ROW = 1
    BLOCK_1X16 = 2
    BLOCK_1X32 = 3
    BLOCK_1X128 = 4
    BLOCK_128X128 = 5


#: The pairs of recipes that the first `_scaled_mm` infers from its scales' shapes.
_PAIRS = (
    (Recipe.TENSOR, Recipe.TENSOR),
    (Recipe.ROW, Recipe.ROW),
    (Recipe.BLOCK_1X128, Recipe.BLOCK_128X128),
    (Recipe.BLOCK_1X128, Recipe.BLOCK_1X128),
    (Recipe.BLOCK_128X128, Recipe.BLOCK_1X128),
)


def convert(op: ir.Operation, target: Target) -> None:
    a, b, scale_a, scale_b, bias, scale_result, _, fast = torch_values.arguments(op, 8)
    a, b = _matrices(a, b, op)
    scale_a, scale_b = (torch_values.tensor(scale, op) for scale in (scale_a, scale_b))
    extents = _extents(a, b)
    if all(ops.element_name(scale) in mx_scales.BLOCKS for scale in (scale_a, scale_b)):
        scales = []
        for name, scale, rows in ("scale_a", scale_a, _M), ("scale_b", scale_b, _N):
            shape = _mx_shape(scale, rows, extents)
            swizzled = mx_scales.is_swizzled(name, scale, shape, target, op)
            scales.append(_mx_scale(name, scale, rows, extents, swizzled, op))
    elif blocks.is_single(scale_a) and blocks.is_single(scale_b):
        scales = [Blocked.scalar("scale_a", scale_a), Blocked.scalar("scale_b", scale_b)]
    else:
        given = f"{scale_a.type} and {scale_b.type} are not"
        message = f"{given} tensor, row, 1x128 or 128x128 scales for {a.type} times {b.type}"
        scales = _settled(_possible_pairs(scale_a, scale_b, extents), extents, op, message)
    _finish(op, _multiply(a, b, scales, fast, op), bias, scale_result)


def _possible_pairs(a: ir.Value, b: ir.Value, extents: list[Int]) -> list[list[Blocked]]:
    """The ways of reading two scales that their static sizes leave open."""
    pairs = [
        [Blocked("scale_a", a, _steps(left, _M)), Blocked("scale_b", b, _steps(right, _N)[::-1])]
        for left, right in _PAIRS
    ]
    return [pair for pair in pairs if all(scale.may_cover(extents) for scale in pair)]


def _settled(
    pairs: list[list[Blocked]], extents: list[Int], op: ir.Operation, message: str
) -> list[Blocked]:
    """Scales for one kernel, which serve whichever of `pairs` a call's sizes turn out to mean."""
    check(bool(pairs), op, message)
    if len(pairs) == 1:
        return pairs[0]
    fits = [left.covers(extents) & right.covers(extents) for left, right in pairs]
    check(reduce(or_, fits), op, message)
    return [_finest(meanings, extents) for meanings in zip(*pairs, strict=True)]


def _finest(meanings: Sequence[Blocked], extents: list[Int]) -> Blocked:
    """A scale with the smallest blocks that it may have. A call with larger ones repeats it."""
    scale, steps = meanings[0], []
    for dimension, size in enumerate(tensors.static_shape(scale.tensor)):
        choices = [meaning.steps[dimension] for meaning in meanings]
        steps.append(None if size == 1 else min(filter(None, choices), default=None))
    finest = replace(scale, steps=steps)
    return replace(finest, tensor=blocks.stretched(scale.tensor, finest.shape_for(extents), _BLOCK))


def convert_v2(op: ir.Operation) -> None:
    a, b, *sides, bias, _, contraction, fast = torch_values.arguments(op, 12)
    a, b = _matrices(a, b, op)
    extents = _extents(a, b)
    contracted = [torch_values.constant(d, op) % 2 for d in torch_values.items(contraction, op)]
    if contracted not in ([], [1, 0]):
        raise ops.error_at(op, "contraction_dim must be empty or (1, 0)")
    left = _scales_v2("scale_a", sides[:3], _M, extents, op)
    right = _scales_v2("scale_b", sides[3:], _N, extents, op)
    scales = [left[0], right[0], *left[1:], *right[1:]]
    _finish(op, _multiply(a, b, scales, fast, op), bias, None)


def _matrices(a: ir.Value, b: ir.Value, op: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """The operands, as M x K and K x N. Unsigned bytes are pairs of four-bit floats, along K."""
    names = {torch_values.element_name(operand) for operand in (a, b)}
    a, b = (torch_values.tensor(operand, op) for operand in (a, b))
    if {a.type.rank, b.type.rank} != {2} or not names <= {*FLOAT8, "ui8"}:
        raise ops.error_at(op, f"a scaled_mm takes FP8 or FP4 matrices, not {a.type} and {b.type}")
    if ops.element_name(a) == "i8":
        a = packing.unpack(a, "f4E2M1FN")
    if ops.element_name(b) == "i8":
        b = tensors.transposed(packing.unpack(tensors.transposed(b, [1, 0]), "f4E2M1FN"), [1, 0])
    return a, b


def _extents(a: ir.Value, b: ir.Value) -> list[Int]:
    m, k = tensors.shape_of(a)
    return [m, tensors.size_of(b, 1), k]


def _steps(recipe: Recipe, rows: int) -> list[Step]:
    """How the loops index a scale of this recipe that is stored as rows by K."""
    if recipe is Recipe.TENSOR:
        return [None, None]
    return [
        (rows, _BLOCK if recipe is Recipe.BLOCK_128X128 else 1),
        None if recipe is Recipe.ROW else (_K, _BLOCK),
    ]


def _mx_shape(scale: ir.Value, rows: int, extents: list[Int]) -> list[Int]:
    return [extents[rows], ceil_div(extents[_K], mx_scales.BLOCKS[ops.element_name(scale)])]


def _mx_scale(
    name: str, scale: ir.Value, rows: int, extents: list[Int], swizzled: bool, op: ir.Operation
) -> Blocked:
    to_plain = mx_scales.unswizzled if swizzled else mx_scales.unpadded
    plain = to_plain(name, scale, _mx_shape(scale, rows, extents), op)
    return Blocked(name, plain, [(rows, 1), (_K, mx_scales.BLOCKS[ops.element_name(scale)])])


def _scales_v2(
    name: str, lists: list[ir.Value], rows: int, extents: list[Int], op: ir.Operation
) -> list[Blocked]:
    """An operand's scale, and for NVFP4 perhaps a second one for the whole tensor."""
    scales, recipes, swizzles = (torch_values.items(argument, op) for argument in lists)
    codes = [torch_values.constant(item, op) for item in recipes]
    known = [*([kind] for kind in Recipe), [Recipe.BLOCK_1X16, Recipe.TENSOR]]
    if len(scales) != len(codes) or codes not in known:
        kinds = "one tensor, row, 1x16, 1x32, 1x128 or 128x128 scale"
        raise ops.error_at(op, f"{name} must be {kinds}, or a 1x16 and a tensor one")
    scale, *rest = (torch_values.tensor(item, op) for item in scales)
    recipe, swizzled = Recipe(codes[0]), any(torch_values.constant(item, op) for item in swizzles)
    if block := {Recipe.BLOCK_1X16: 16, Recipe.BLOCK_1X32: 32}.get(recipe):
        if mx_scales.BLOCKS.get(ops.element_name(scale)) != block:
            raise ops.error_at(op, f"{name} must be f8E4M3FN for 1x16 and f8E8M0FNU for 1x32")
        overall = [Blocked.scalar(name, tensor) for tensor in rest]
        return [_mx_scale(name, scale, rows, extents, swizzled, op), *overall]
    if swizzled:
        raise ops.error_at(op, f"{name} is swizzled, which only 1x16 and 1x32 scales can be")
    return [_f32_scale(name, scale, recipe, rows, extents, op)]


def _f32_scale(
    name: str, scale: ir.Value, recipe: Recipe, rows: int, extents: list[Int], op: ir.Operation
) -> Blocked:
    if recipe is Recipe.TENSOR:
        return Blocked.scalar(name, scale)
    steps = _steps(recipe, rows)
    if recipe is Recipe.BLOCK_128X128:
        # These come K first, with their count along K padded to a multiple of 4.
        padded = Blocked(name, scale, [(_K, 1), steps[0]])
        count = ceil_div(extents[_K], _BLOCK)
        padded.operand([*extents[:_K], ceil_div(count, 4) * 4], op)
        return Blocked(name, tensors.corner(scale, [count, tensors.size_of(scale, 1)]), steps[::-1])
    return Blocked(name, scale, steps[::-1] if recipe is Recipe.ROW and rows == _N else steps)


def _multiply(
    a: ir.Value, b: ir.Value, scales: list[Blocked], fast: ir.Value, op: ir.Operation
) -> ir.Value:
    for scale in scales:
        element = ops.element_name(scale.tensor)
        if element != "f32" and (_K, mx_scales.BLOCKS.get(element)) not in scale.steps:
            raise ops.error_at(op, "the scales of a scaled_mm must be f32, or those of MX or NVFP4")
    left, right = Blocked("self", a, [(_M, 1), (_K, 1)]), Blocked("mat2", b, [(_K, 1), (_N, 1)])
    sums = blocks.scaled_product([left, scales[0], right, *scales[1:]], _extents(a, b), op)
    if torch_values.constant(fast, op):
        sums.owner.attributes[FAST_MARK] = ir.UnitAttr.get()
    return sums


def _finish(op: ir.Operation, sums: ir.Value, bias: ir.Value, scale: ir.Value | None) -> None:
    element = torch_values.builtin_type(op.result.type, op).element_type
    steps: list[tuple[str, Blocked]] = []
    if not torch_values.is_none(bias):
        row = torch_values.tensor(bias, op)
        along_n: list[Step] = [*[None] * (row.type.rank - 1), (_N, 1)]
        steps.append(("arith.addf", Blocked("bias", row, along_n)))
    # PyTorch ignores the output scale unless the result is FP8.
    if scale is not None and not torch_values.is_none(scale) and str(element) in FLOAT8:
        steps.append(("arith.divf", Blocked.scalar("scale_result", torch_values.tensor(scale, op))))

    def compute(elements: list[Val]) -> Val:
        value = elements[0]
        for (name, _), operand in zip(steps, elements[1:], strict=True):
            value = apply(name, value, operand.to("f32"))
        # cuBLASLt saturates every FP8 result, unlike a cast in PyTorch.
        if str(element) in FLOAT8:
            value = blocks.saturate(value, str(element))
        return value.to(str(element))

    operands = [operand for _, operand in steps]
    torch_values.replace(op, blocks.elementwise(sums, operands, element, compute, op))
