"""Gives each framework's indices their meaning before IREE reads them.

ONNX and PyTorch call an index out of range an error, and let some operators count from the end.
`check-values` finds most such errors in the linalg. The operators here would hide them from it, by
flattening or truncating their indices, or do not count from the end at all in IREE.

StableHLO has no such error: a gather clamps its indices, and a scatter skips the update.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.importing import blocks, casts, torch_values
from compiler_plugin.importing.torch_values import element_name
from compiler_plugin.ir import accesses, ops, tensors
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Int, Val, apply, as_val


def check_points(op: ir.Operation) -> None:
    """Check the indices of GatherND or ScatterND: a coordinate for each leading dimension."""
    shape = tensors.shape_of(torch_values.tensor(op.operands[0], op))
    depth = torch_values.builtin_type(op.operands[1].type, op).shape[-1]
    if depth > 0:
        sizes = shape[torch_values.option(op, "batch_dims", 0) :][:depth]
        op.operands[1] = _checked(op.operands[1], sizes, op, from_the_end=True)


def check_scatter(op: ir.Operation) -> None:
    """Check the indices of PyTorch's `scatter` or its reducing forms, which may not be negative."""
    shape = tensors.shape_of(torch_values.tensor(op.operands[0], op)) or [1]
    size = shape[torch_values.constant(op.operands[1], op)]
    op.operands[2] = _checked(op.operands[2], [size], op, from_the_end=False)


def check_one_hot(op: ir.Operation) -> None:
    """Check the classes of PyTorch's `one_hot`. ONNX's OneHot gives zeros for one out of range."""
    count = ops.producer(op.operands[1], "torch.constant.int")
    if count and (classes := count.attributes["value"].value) > 0:
        op.operands[0] = _checked(op.operands[0], [classes], op, from_the_end=False)


def check_index_put(op: ir.Operation) -> None:
    """Check the indices of PyTorch's `index_put`.

    A mask among them may cover several dimensions.
    """
    shape = tensors.shape_of(torch_values.tensor(op.operands[0], op))
    checked, dimension = [], 0
    for index in torch_values.items(op.operands[1], op):
        is_mask = element_name(index) == "i1"
        is_integer = element_name(index).startswith("si")
        size = shape[dimension : dimension + 1]
        checked.append(_checked(index, size, op, from_the_end=True) if is_integer else index)
        dimension += torch_values.builtin_type(index.type, op).rank if is_mask else 1
    op.operands[1] = ops.create("torch.prim.ListConstruct", checked, [op.operands[1].type]).result


def masks_as_booleans(op: ir.Operation) -> None:
    """Convert the tensors of bytes in a PyTorch list of indices, which are masks, to booleans."""
    given = torch_values.items(op.operands[1], op)

    def mask(index: ir.Value) -> ir.Value:
        is_set = casts.mapped(index, "i1", lambda byte: compare("ne", byte, 0), op)
        return torch_values.wrap(is_set, "i1")

    if any(element_name(index) == "ui8" for index in given):
        masks = [mask(index) if element_name(index) == "ui8" else index for index in given]
        op.operands[1] = torch_values.new_list(masks, op.operands[1])


def _checked(
    indices: ir.Value, sizes: Sequence[Int], op: ir.Operation, from_the_end: bool
) -> ir.Value:
    """Assert that indices are in range, and clamp them.

    If there are several sizes, the last dimension runs over them.
    """
    element = element_name(indices)
    last = torch_values.builtin_type(indices.type, op).rank - 1

    def compute(index: Val) -> Val:
        size = accesses.by_position(sizes, last).to("i64")
        position = casts.convert(index, element, "si64")
        if from_the_end:
            position = compare("slt", position, 0).select(position + size, position)
        return accesses.checked(position, size, op).to(torch_values.stored_element(element))

    return torch_values.wrap(casts.mapped(indices, element, compute, op), element)


def widen_unsigned_indices(op: ir.Operation) -> None:
    """Widen a StableHLO gather's or scatter's unsigned indices, which IREE would read as signed."""
    number = len(op.operands) // 2
    indices = op.operands[number]
    if ops.element_name(indices) in ("ui8", "ui16", "ui32"):
        type = ops.with_element(indices.type, ops.type_named("i64"))
        op.operands[number] = ops.create("stablehlo.convert", [indices], [type]).result


def follow_stablehlo(module: ir.Operation) -> None:
    """Clamp the gathers that IREE's import has left unclamped, and guard all of its scatters."""
    for extract in ops.walk(module, "tensor.extract"):
        with ops.before(extract):
            for number, size in accesses.unproven_indices(extract):
                index = Val(extract.operands[number])
                extract.operands[number] = accesses.clamped(index, size).raw
    for scatter in ops.walk(module, accesses.SCATTER):
        with ops.before(scatter):
            _skip_out_of_range(scatter)


def _skip_out_of_range(scatter: ir.Operation) -> None:
    updates, indices, original = scatter.operands
    limits, batch = accesses.scatter_limits(scatter), accesses.batch_shape(scatter)

    def is_in_range(_: list[Val]) -> list[Val]:
        position = [Val(linalg.IndexOp(loop).result) for loop in range(len(batch))]
        fits = as_val(1, "i1")
        for number, limit in enumerate(limits):
            where = [*position, as_val(number, "index")][: indices.type.rank]
            index = apply("tensor.extract", Val(indices), *where, type=indices.type.element_type)
            fits &= index.cast("arith.index_cast", "index") < limit
        return [fits]

    whole = tensors.empty(batch, ops.type_named("i1")), ir.AffineMap.get_identity(len(batch))
    (mask,) = tensors.generic([], [whole], is_in_range)
    bounded = blocks.elementwise(
        indices,
        [],
        indices.type.element_type,
        lambda index: accesses.scatter_index(index[0], scatter, limits, accesses.clamped),
        scatter,
    )
    operands, attributes = [updates, bounded, mask, original], ops.attributes_of(scatter)
    masked = ops.create(scatter.name, operands, scatter.results.types, regions=1, **attributes)
    ops.body(scatter).append_to(masked.regions[0])
    ops.replace(scatter, masked.results)
