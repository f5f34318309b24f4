"""Moves the transpose of attention's heads below the ops that follow it, as rotary embeddings do.

Those ops then see a matmul's result as it is stored, and can join its stretch.
"""

from torch import Tensor, fx
from torch.fx import Node

from fp8_iree.torch.backend import nodes
from fp8_iree.torch.backend.nodes import MATMULS, add_node, aten, value


def sink(graph: fx.Graph) -> None:
    """Rewrite each `op(permute(x), y)`, where `x` follows from a matmul, as `permute(op(x, z))`."""
    follows: set[Node] = set()
    for node in list(graph.nodes):
        sources = [source for source in node.all_input_nodes if source in follows]
        orders = {_order(source) for source in sources} - {None}
        if len(orders) == 1 and _acts_on_rows(node) and (order := orders.pop()):
            with graph.inserting_before(node):
                moved = _below(node, order)
            if moved:
                node.replace_all_uses_with(moved)
                graph.erase_node(node)
                follows |= {moved, moved.args[0]}
        elif node.target in MATMULS or (sources and _is_cheap(node)):
            follows.add(node)
    graph.eliminate_dead_code(lambda node: node.target not in nodes.VIEWS)


def _is_cheap(node: Node) -> bool:
    return nodes.is_item(node) or node.target in nodes.VIEWS or _acts_on_rows(node)


def _acts_on_rows(node: Node) -> bool:
    """Whether an op treats all the dimensions before the last alike."""
    is_cut = node.target in (aten.slice.Tensor, aten.cat.default) and nodes.is_along_rows(node)
    return isinstance(value(node), Tensor) and (is_cut or nodes.is_elementwise(node))


def _order(node: Node) -> tuple[int, ...] | None:
    """The order of dimensions that a transpose gives, if it leaves the last one in place."""
    if node.target is not aten.permute.default:
        return None
    order = tuple(dimension % value(node).dim() for dimension in node.args[1])
    return order if order[-1] == len(order) - 1 else None


def _below(node: Node, order: tuple[int, ...]) -> Node | None:
    """Add the node's op on untransposed operands, and its transpose, if that needs no copy."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    others = [source for source in node.all_input_nodes if _order(source) != order]
    if not all(isinstance(value(source), Tensor) for source in others):
        return None
    padded = {one: value(one)[(None,) * (len(order) - value(one).dim())] for one in others}
    views = {source: tensor.permute(inverse) for source, tensor in padded.items()}
    if value(node).dim() != len(order) or not all(
        view.is_contiguous() and value(source).is_contiguous() for source, view in views.items()
    ):
        return None

    def untransposed(source: Node) -> Node:
        if source not in views:
            return source.args[0]
        shape = [size if type(size) is int else -1 for size in views[source].shape]
        return add_node(node.graph, aten.reshape.default, source, shape)

    if any(sum(type(size) is not int for size in view.shape) > 1 for view in views.values()):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), untransposed)
    result = add_node(node.graph, node.target, *args, **kwargs)
    return add_node(node.graph, aten.permute.default, result, list(order))
