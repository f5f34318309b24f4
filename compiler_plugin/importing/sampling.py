"""`grid_sample`, which ONNX's GridSample also becomes.

IREE's version reads other memory more than one pixel outside the image, and rounds ties up.
"""

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.importing import blocks, torch_values
from compiler_plugin.ir import accesses, ops, tensors
from compiler_plugin.ir.values import Int, Val, apply, as_val

_BILINEAR, _NEAREST = _ZEROS, _BORDER = 0, 1


def grid_sample(op: ir.Operation) -> None:
    image, grid = (torch_values.tensor(operand, op) for operand in op.operands[:2])
    mode, padding, aligns_corners = (torch_values.constant(v, op) for v in op.operands[2:])
    if (
        image.type.rank != 4
        or mode not in (_BILINEAR, _NEAREST)
        or padding not in (_ZEROS, _BORDER)
    ):
        kinds = "bilinear or nearest, in two dimensions, with zeros or border padding"
        raise ops.error_at(op, f"grid sampling must be {kinds}")
    batch, channels, height, width = tensors.shape_of(image)
    shape = [batch, channels, *tensors.shape_of(grid)[1:3]]
    blocks.Blocked("the grid", grid, [(loop, 1) for loop in range(4)]).operand(
        [batch, *shape[2:], 2], op
    )

    def read(tensor: ir.Value, *index: Val) -> Val:
        return apply("tensor.extract", Val(tensor), *index, type=tensor.type.element_type).to("f32")

    def taps(coordinate: Val, size: Int) -> list[tuple[Val, Val, Val]]:
        """Along one axis: each pixel that is read, its weight, and whether it is in the image."""
        extent = as_val(size, "i32").cast("arith.sitofp", "f32")
        if aligns_corners:
            position = (coordinate + 1) * 0.5 * (extent - 1)
        else:
            position = ((coordinate + 1) * extent - 1) * 0.5
        low, high = (
            (position.like(0), extent - 1)
            if padding == _BORDER
            else (position.like(-2), extent + 1)
        )
        position = apply("arith.minnumf", apply("arith.maxnumf", position, low), high)
        first = apply("math.roundeven" if mode == _NEAREST else "math.floor", position)
        weights = [first.like(1)] if mode == _NEAREST else [first + 1 - position, position - first]
        start = first.cast("arith.fptosi", "i32").cast("arith.index_cast", "index")
        return [
            (accesses.clamped(start + step, size), weight, start + step < size)
            for step, weight in enumerate(weights)
        ]

    def sample(_: list[Val]) -> Val:
        n, channel, row, column = (Val(linalg.IndexOp(loop).result) for loop in range(4))
        x, y = (read(grid, n, row, column, as_val(axis, "index")) for axis in (0, 1))
        total = x.like(0)
        for down, row_weight, has_row in taps(y, height):
            for across, weight, has_column in taps(x, width):
                pixel = (has_row & has_column).select(read(image, n, channel, down, across), 0)
                total += pixel * (row_weight * weight)
        return total.to(ops.element_name(image))

    torch_values.replace(op, blocks.tabulate(shape, [], image.type.element_type, sample, op))
