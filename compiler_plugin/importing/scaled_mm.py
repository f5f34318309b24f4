"""`torch._scaled_mm` and its v2 as linalg, in a form that `raise` recognises."""

from enum import IntEnum

from iree.compiler import ir

from compiler_plugin.dialects.scaled_matmul import FAST_MARK
from compiler_plugin.formats import FLOAT8
from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.importing.blocks import Blocked, Step
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, apply, ceil_div

_M, _N, _K = range(3)
_BLOCK = 128


class _Recipe(IntEnum):
    """PyTorch's `ScalingType`, without the MX ones."""

    TENSOR = 0
    ROW = 1
    BLOCK_1X128 = 4
    BLOCK_128X128 = 5


#: The first version has no recipes: they follow from the scales' shapes. Where dynamic sizes leave
#: a choice, the earlier pair is taken, and each call checks it.
_PAIRS = (
    (_Recipe.ROW, _Recipe.ROW),
    (_Recipe.BLOCK_1X128, _Recipe.BLOCK_128X128),
    (_Recipe.BLOCK_1X128, _Recipe.BLOCK_1X128),
    (_Recipe.BLOCK_128X128, _Recipe.BLOCK_1X128),
)


def convert(op: ir.Operation) -> None:
    a, b, scale_a, scale_b, bias, scale_result, _, fast = _arguments(op, 8)
    a, b, scale_a, scale_b = (torch_values.tensor(each, op) for each in (a, b, scale_a, scale_b))
    extents = _extents(a, b, op)
    candidates = [
        [
            Blocked("scale_a", scale_a, _steps(left, _M)),
            Blocked("scale_b", scale_b, _steps(right, _N)[::-1]),
        ]
        for left, right in _PAIRS
    ]
    scales = next((pair for pair in candidates if all(_fits(s, extents) for s in pair)), None)
    if blocks.is_single(scale_a) and blocks.is_single(scale_b):
        scales = [Blocked.scalar("scale_a", scale_a), Blocked.scalar("scale_b", scale_b)]
    if scales is None:
        given = f"{scale_a.type} and {scale_b.type} are not"
        kinds = "tensor, row, 1x128 or 128x128 scales"
        raise ops.error_at(op, f"{given} {kinds} for {a.type} times {b.type}")
    _finish(op, _multiply(a, b, scales, fast, op), bias, scale_result)


def convert_v2(op: ir.Operation) -> None:
    a, b, *sides, bias, _, contraction, fast = _arguments(op, 12)
    a, b = (torch_values.tensor(each, op) for each in (a, b))
    extents = _extents(a, b, op)
    contracted = [torch_values.constant(d, op) % 2 for d in torch_values.items(contraction, op)]
    if contracted not in ([], [1, 0]):
        raise ops.error_at(op, "contraction_dim must be empty or (1, 0)")
    scales = [
        _scale_v2("scale_a", sides[:3], _M, extents, op),
        _scale_v2("scale_b", sides[3:], _N, extents, op),
    ]
    _finish(op, _multiply(a, b, scales, fast, op), bias, None)


def _arguments(op: ir.Operation, count: int) -> list[ir.Value]:
    if len(op.operands) != count or len(op.results) != 1:
        name = torch_values.operator_name(op)
        raise ops.error_at(op, f"{name} takes {count} arguments and gives one result")
    return list(op.operands)


def _extents(a: ir.Value, b: ir.Value, op: ir.Operation) -> list[Int]:
    if any(each.type.rank != 2 or ops.element_name(each) not in FLOAT8 for each in (a, b)):
        raise ops.error_at(op, f"a scaled_mm takes FP8 matrices, not {a.type} and {b.type}")
    m, k = tensors.shape_of(a)
    return [m, tensors.size_of(b, 1), k]


def _steps(recipe: _Recipe, rows: int) -> list[Step]:
    """For a scale that is stored as rows by K."""
    return [
        (rows, _BLOCK if recipe is _Recipe.BLOCK_128X128 else 1),
        None if recipe is _Recipe.ROW else (_K, _BLOCK),
    ]


def _fits(scale: Blocked, extents: list[Int]) -> bool:
    have, want = tensors.static_shape(scale.tensor), scale.shape_for(extents)
    return len(have) == len(want) and all(
        isinstance(wanted, Val) or size == wanted for size, wanted in zip(have, want, strict=True)
    )


def _scale_v2(
    name: str, lists: list[ir.Value], rows: int, extents: list[Int], op: ir.Operation
) -> Blocked:
    scales, recipes, swizzles = (torch_values.items(each, op) for each in lists)
    codes = [torch_values.constant(each, op) for each in recipes]
    if len(scales) != 1 or codes not in [[each] for each in _Recipe]:
        raise ops.error_at(op, f"{name} must be one tensor, row, 1x128 or 128x128 scale")
    if any(torch_values.constant(each, op) for each in swizzles):
        raise ops.error_at(op, f"{name} is swizzled, which is not supported")
    scale, recipe = torch_values.tensor(scales[0], op), _Recipe(codes[0])
    if recipe is _Recipe.TENSOR:
        return Blocked.scalar(name, scale)
    steps = _steps(recipe, rows)
    if recipe is _Recipe.BLOCK_128X128:
        # These come K first, with their count along K padded to a multiple of 4.
        padded = Blocked(name, scale, [(_K, 1), steps[0]])
        count = ceil_div(extents[_K], _BLOCK)
        padded.operand([*extents[:_K], ceil_div(count, 4) * 4], op)
        return Blocked(name, tensors.corner(scale, [count, tensors.size_of(scale, 1)]), steps[::-1])
    return Blocked(name, scale, steps[::-1] if recipe is _Recipe.ROW and rows == _N else steps)


def _multiply(
    a: ir.Value, b: ir.Value, scales: list[Blocked], fast: ir.Value, op: ir.Operation
) -> ir.Value:
    if any(ops.element_name(each.tensor) != "f32" for each in scales):
        raise ops.error_at(op, "the scales of a scaled_mm must be f32")
    extents = _extents(a, b, op)
    matrices = Blocked("self", a, [(_M, 1), (_K, 1)]), Blocked("mat2", b, [(_K, 1), (_N, 1)])
    inputs = [each.operand(extents, op) for each in (*matrices, *scales)]
    start = tensors.zeros(extents[:_K], ops.type_named("f32"))

    def step(elements: list[Val]) -> list[Val]:
        left, right, left_scale, right_scale, total = elements
        return [total + (left.to("f32") * left_scale) * (right.to("f32") * right_scale)]

    result_map = ir.AffineMap.get_identity(3).get_major_submap(2)
    (sums,) = tensors.generic(inputs, [(start, result_map)], step, reductions=1)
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
        return value.to(str(element))

    operands = [operand for _, operand in steps]
    torch_values.replace(op, blocks.elementwise(sums, operands, element, compute, op))
