"""Says what the nodes of an ATen graph are, and which of them a stretch can hold."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int
from torch.utils._pytree import tree_leaves

from fp8_iree.torch.dtypes import FLOATS, FP8
from fp8_iree.torch.ops import layer_ops, matmul

aten = torch.ops.aten

MATMULS = {
    aten._scaled_mm.default,
    aten._scaled_mm_v2.default,
    matmul.OP,
    layer_ops.linear,
    layer_ops.gated,
}
#: The ops that a stretch is cut for. Everything else in it is there only to fuse with these.
ANCHORS = {*MATMULS, layer_ops.quantize}
RESHAPES = {
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}
VIEWS = {*RESHAPES, aten.expand.default, aten.permute.default, aten.slice.Tensor}
#: The reductions of norms and quantisers. Each takes its dimensions as its second argument.
REDUCTIONS = {
    aten.amax.default,
    aten.amin.default,
    aten.max.default,
    aten.mean.dim,
    aten.sum.dim_IntList,
    aten.var_mean.correction,
}
_CAST = torch.ops.prims.convert_element_type.default
_TYPES = {*FLOATS, *FP8, torch.bool}


def value(node: Node) -> Any:
    return node.meta.get("val")


def add_node(graph: fx.Graph, op: object, *args: object, **kwargs: object) -> Node:
    """Add a call of an op to a graph, with its fake result."""
    node = graph.call_function(op, args, kwargs)
    node.meta["val"] = node.target(*fx.map_arg(args, value), **kwargs)
    return node


def is_along_rows(node: Node) -> bool:
    """Whether a slice or a concatenation is along the last dimension."""
    rank = value(node).dim()
    return bool(len(node.args) > 1 and node.args[1] % rank == rank - 1)


def is_elementwise(node: Node) -> bool:
    return node.target is _CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_free(node: Node) -> bool:
    """Whether a node is a view or a widening cast, which is better repeated than stored."""
    is_cast = node.target is _CAST and value(node).itemsize > value(node.args[0]).itemsize
    return is_cast or node.target in VIEWS


def takes_codes(anchor: Node) -> bool:
    """Whether an anchor quantises its first argument, or takes it already quantised."""
    if anchor.target is layer_ops.linear and layer_ops.quantises_input(anchor.args):
        return True
    return anchor.target not in MATMULS or value(anchor.args[0]).dtype not in FLOATS


def is_item(node: Node) -> bool:
    """Whether a node only picks one result of an op that has several."""
    return node.target is operator.getitem


def computes(node: Node) -> bool:
    """Whether a node does any work, as a view does not."""
    return node.op == "call_function" and not is_item(node) and node.target not in VIEWS


def tensor_inputs(node: Node) -> list[Node]:
    """The nodes that a node reads. The sizes that a view is given follow from its result."""
    return [node.args[0]] if node.target in VIEWS else list(node.all_input_nodes)


def row_dimensions(shape: Sequence[Any]) -> int:
    """The number of leading dimensions, up to the last dynamic one, that a stretch joins."""
    return max((n + 1 for n, size in enumerate(shape) if not is_concrete_int(size)), default=0)


def flat_shape(shape: Sequence[Any]) -> list[int]:
    """A tensor's shape in a stretch, where its only dynamic size is the first, written as -1."""
    count = row_dimensions(shape)
    return [-1] * bool(count) + list(map(int, shape[count:]))


def reduced_dimensions(node: Node) -> list[int]:
    """The dimensions that a reduction removes, counted from the end."""
    rank = value(node.all_input_nodes[0]).dim()
    given = node.args[1] if len(node.args) > 1 else None
    return sorted(dimension % rank - rank for dimension in given or range(rank))


def why_unfit(node: Node) -> str | None:
    """Why no stretch can hold this node, whatever its neighbours are."""
    if is_item(node):
        return why_unfit(node.args[0])
    is_join = node.target is aten.cat.default and len(node.args[0]) == 2 and is_along_rows(node)
    if not (node.target in ANCHORS | VIEWS | REDUCTIONS or is_elementwise(node) or is_join):
        return "it is no norm, quantiser or elementwise op"
    tensors = tree_leaves(list(map(value, [node, *tensor_inputs(node)])))
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return "it takes a number that changes from call to call"
    if any(free_unbacked_symbols(tensor) or not tensor.numel() for tensor in tensors):
        return "its size is zero, or depends on data"
    if len({tensor.device for tensor in tensors}) > 1 or tensors[0].is_meta:
        return "its tensors are not on one device"
    if node.target in ANCHORS:
        is_dynamic = any(row_dimensions(tensor.shape) > 1 for tensor in tensors)
        return "its N or K is dynamic" if is_dynamic else None
    if node.target in VIEWS:
        return _why_unfit_view(node)
    if others := {str(t.dtype) for t in tensors if t.dtype not in _TYPES}:
        return f"it computes with {min(others)}"
    if not tensors[0].is_contiguous():
        return "it reads through a transpose"
    if node.target in REDUCTIONS:
        if not tensors[-1].dim():
            return "it reduces a single number"
        shape, count = tensors[-1].shape, len(dimensions := reduced_dimensions(node))
        is_last = dimensions[0] == -count and len(shape) - count >= row_dimensions(shape)
        return None if is_last or count == len(shape) else "it does not reduce within rows"
    return _why_unfit_broadcast(tensors[0], tensors[1:])


def _why_unfit_view(view: Node) -> str | None:
    result, source = value(view), value(view.args[0])
    if view.target is aten.expand.default:
        return _why_unfit_broadcast(result, [source])
    if view.target is aten.permute.default:
        is_operand = all(user.target in MATMULS for user in view.users)
        return None if is_operand and not row_dimensions(source.shape) else "it is a transpose"
    if view.target is aten.slice.Tensor:
        is_static = len(view.all_input_nodes) == 1 and row_dimensions(source.shape) < source.dim()
        return None if is_static and is_along_rows(view) else "it is a slice of rows"
    return None


def _why_unfit_broadcast(result: Tensor, operands: Sequence[Tensor]) -> str | None:
    """Once the rows are joined, an operand must either have them all or be the same for all."""
    count = row_dimensions(result.shape)
    for operand in operands:
        rows = [*[1] * (result.dim() - operand.dim()), *operand.shape][:count]
        if list(map(str, rows)) not in (list(map(str, result.shape[:count])), ["1"] * count):
            return "it broadcasts along some of the dynamic dimensions"
    return None
