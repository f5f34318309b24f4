"""Dynamic quantisation as ordinary linalg, by the rules of `fp8_iree.quantize`."""

from iree.compiler import ir

from compiler_plugin.dialects.indexed import affine_map
from compiler_plugin.importing.blocks import saturate
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, apply, ceil_div
from compiler_plugin.spec.formats import FLOAT8
from compiler_plugin.spec.tensors import MN, Dim, Indexing, block_along

#: The lower bound on a scale: the smallest normal f32. It keeps a block of zeros from dividing by
#: zero.
_SMALLEST_SCALE = 2.0**-126


def quantise(x: ir.Value, format: str, block: Indexing) -> list[ir.Value]:
    """Build a matrix's codes, and its f32 scales, of which there is one for each block."""
    amax, own = largest_magnitude(x, block), ir.AffineMap.get_identity(len(block))

    def scale(elements: list[Val]) -> list[Val]:
        ratio = apply("arith.divf", elements[0], elements[0].like(FLOAT8[format].largest))
        return [apply("arith.maximumf", ratio, ratio.like(_SMALLEST_SCALE))]

    (scales,) = tensors.generic([(amax, own)], [(_like(amax, "f32"), own)], scale)
    return [_codes(x, scales, format, block), scales]


def _codes(x: ir.Value, scales: ir.Value, format: str, block: Indexing) -> ir.Value:
    def code(elements: list[Val]) -> list[Val]:
        return [
            saturate(apply("arith.divf", elements[0].to("f32"), elements[1]), format).to(format)
        ]

    whole = affine_map(MN, "mn")
    inputs = [(x, whole), (scales, affine_map(block, "mn"))]
    return tensors.generic(inputs, [(_like(x, format), whole)], code)[0]


def _like(value: ir.Value, element: str) -> ir.Value:
    return tensors.empty(tensors.shape_of(value), ops.type_named(element))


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
