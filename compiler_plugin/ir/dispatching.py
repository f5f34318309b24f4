"""IREE's ops for the two sides of a dispatch: an executable's export and function, and its call."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, apply, as_val

#: A function from a dispatch's workload to its workgroups along X, Y and Z.
Grid = Callable[[list[Val]], Sequence[Int]]


def export(name: str, layout: ir.Attribute, workload_sizes: int, grid: Grid) -> None:
    """Build an executable's only export, whose workload has so many sizes."""
    ordinal = ops.integer_attribute(0, "index")
    op = ops.create(
        "hal.executable.export", regions=2, sym_name=name, ordinal=ordinal, layout=layout
    )
    types = ["!hal.device", *["index"] * workload_sizes]
    with ops.inside(op.regions[0], *map(ops.type_named, types)) as (_, *workload):
        counts = grid(list(map(Val, workload)))
        ops.create("hal.return", [as_val(count, "index").raw for count in counts])


def function(module: ir.Operation, name: str, **attributes: Any) -> ir.Operation:
    """Build a kernel's function in an executable's empty module. Its body is left to the caller."""
    with ops.inside(module.regions[0]):
        type = ir.FunctionType.get([], [])
        return ops.create("func.func", regions=1, sym_name=name, function_type=type, **attributes)


def constant(layout: ir.Attribute, number: int) -> Val:
    """Within a kernel, one of the 32-bit words that its dispatch passed."""
    ordinal, word = ops.integer_attribute(number, "index"), ops.type_named("i32")
    return apply("hal.interface.constant.load", type=word, layout=layout, ordinal=ordinal)


def binding(
    layout: ir.Attribute,
    number: int,
    element: str,
    shape: Sequence[Int],
    offset: Val | None = None,
) -> Val:
    """Within a kernel, one of the buffers that its dispatch passed, as a memref."""
    tensor = tensors.tensor_type(shape, ops.type_named(element))
    space = ir.Attribute.parse("#hal.descriptor_type<storage_buffer>")
    offsets = [] if offset is None else [offset]
    sizes = [size.to("index") for size in shape if isinstance(size, Val)]
    return apply(
        "hal.interface.binding.subspan",
        *offsets,
        *sizes,
        type=ir.MemRefType.get(tensor.shape, tensor.element_type, memory_space=space),
        layout=layout,
        binding=ops.integer_attribute(number, "index"),
        operandSegmentSizes=ops.segments(offsets, sizes),
    )


def dispatch(
    symbol: Sequence[str],
    workload: Sequence[Val],
    words: Sequence[Val],
    inputs: Sequence[tuple[ir.Value, Sequence[Int]]],
    results: Sequence[tuple[ir.Type, Sequence[Int]]],
) -> list[ir.Value]:
    """Call the export at the path `symbol`. Each input tensor and result type has its shape."""
    segments = (
        [size.raw for size in workload],
        [*(word.raw for word in words), *(tensor for tensor, _ in inputs)],
        [size for _, shape in inputs for size in tensors.dynamic_sizes(shape)],
        [size for _, shape in results for size in tensors.dynamic_sizes(shape)],
    )
    call = ops.create(
        "flow.dispatch",
        [value for segment in segments for value in segment],
        [type for type, _ in results],
        entry_points=[ir.SymbolRefAttr.get(symbol)],
        tied_operands=[ops.integer_attribute(-1, "index")] * len(results),
        operandSegmentSizes=ops.segments(*segments),
    )
    return list(call.results)
