"""Chooses the stretches of an ATen graph, from its data flow alone.

A stretch holds matmuls, the elementwise ops that follow them, and whatever leads to their operands:
residual adds, norms, activations and quantisers.
"""

from collections import defaultdict
from collections.abc import Container

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from fp8_iree.torch.backend import nodes, transposes
from fp8_iree.torch.backend.nodes import ANCHORS, MATMULS, VIEWS, add_node, aten, value

#: The most matmuls in series in one stretch. A deep model then has equal stretches, which compile
#: once. A transformer has this many from one attention to the next.
_MOST_IN_SERIES = 4


def prepare(graph: fx.Graph) -> None:
    """Give each free node one user, whose stretch it can join, and the anchors dense operands."""
    for split in graph.find_nodes(op="call_function", target=aten.split.Tensor):
        if type(split.args[1]) is int:
            _replace_by_slices(split)
    transposes.sink(graph)
    fit = _fit(graph, ())
    for node in [node for node in reversed(graph.nodes) if node in fit and nodes.is_free(node)]:
        for user in list(node.users)[1:]:
            with graph.inserting_before(node):
                fit.add(copy := graph.node_copy(node))
            user.replace_input_with(node, copy)
    for anchor in [node for node in graph.nodes if node in fit and node.target in ANCHORS]:
        for operand in anchor.all_input_nodes:
            if not _is_readable(operand, fit):
                with graph.inserting_before(anchor):
                    anchor.replace_input_with(operand, _dense(operand, anchor))


def _replace_by_slices(split: Node) -> None:
    graph, (source, size, dimension) = split.graph, (*split.args, 0)[:3]
    for item in list(split.users):
        start = item.args[1] * size
        with graph.inserting_before(item):
            piece = add_node(graph, aten.slice.Tensor, source, dimension, start, start + size)
        item.replace_all_uses_with(piece)
        graph.erase_node(item)
    graph.erase_node(split)


def _dense(operand: Node, anchor: Node) -> Node:
    """A matmul reads a column-major matrix in place. Inductor copies any other layout."""
    graph, tensor = operand.graph, value(operand)
    is_matrix = tensor.dim() == 2 and not nodes.row_dimensions(tensor.shape)
    if anchor.target in MATMULS and is_matrix and tensor.t().is_contiguous():
        stored = add_node(graph, aten.permute.default, operand, [1, 0])
        return add_node(graph, aten.permute.default, stored, [1, 0])
    return add_node(graph, aten.clone.default, operand, memory_format=torch.contiguous_format)


def _is_readable(node: Node, fit: Container[Node]) -> bool:
    is_dense = not isinstance(value(node), Tensor) or value(node).is_contiguous()
    return is_dense or (node in fit and node.target in VIEWS)


def _fit(graph: fx.Graph, refused: Container[Node]) -> set[Node]:
    """The nodes that a stretch could hold."""
    fit: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or nodes.why_unfit(node):
            continue
        if nodes.is_item(node):
            is_fit = node.args[0] in fit
        else:
            reads = all(_is_readable(source, fit) for source in nodes.tensor_inputs(node))
            is_fit = node not in refused and (reads or node.target in ANCHORS)
            if node.target in nodes.RESHAPES and node.args[0] not in fit:
                # Rows that Inductor joins, as from attention's heads, look like any others.
                is_fit &= str(value(node).shape[-1:]) == str(value(node.args[0]).shape[-1:])
        if is_fit:
            fit.add(node)
    return fit


def stretches(graph: fx.Graph, refused: Container[Node]) -> list[tuple[Node, ...]]:
    """The stretches of a prepared graph, none of which holds a node that is `refused`."""
    fit = _fit(graph, refused)
    epilogues = _epilogues(graph, fit)
    chosen = epilogues | _prologues(graph, fit, epilogues)
    chosen |= {user for node in chosen for user in node.users if nodes.is_item(user)}
    stages = _stages(graph, chosen, epilogues)

    # The nodes of one stage belong together if they read or write the same tensor.
    leaders = {node: node for node in chosen}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            node = leaders[node]
        return node

    ordered = [node for node in graph.nodes if node in chosen]
    first_use: dict[tuple[Node, int], Node] = {}
    for node in ordered:
        for tensor in (node, *nodes.tensor_inputs(node)):
            other = first_use.setdefault((tensor, stages[node]), node)
            leaders[leader(node)] = leader(other)
    groups = defaultdict(list)
    for node in ordered:
        groups[leader(node)].append(node)
    return [tuple(g) for g in groups.values() if any(n.target in ANCHORS for n in g)]


def _epilogues(graph: fx.Graph, fit: Container[Node]) -> set[Node]:
    """The matmuls, and the nodes that can be computed from one element of their results."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    #: For each node that depends on matmuls, the last of those.
    latest: dict[Node, Node] = {}
    found: set[Node] = set()
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if source in latest]
        if node.target in MATMULS and node in fit:
            latest[node] = node
            found.add(node)
        elif sources:
            latest[node] = matmul = max((latest[s] for s in sources), key=numbers.__getitem__)
            ours = [source for source in sources if latest[source] is matmul]
            if node in fit and found.issuperset(ours) and _keeps_elements(node, ours[0]):
                found.add(node)
    # An epilogue ends in no view or half, and in nothing wider than the product that is passed on.
    for node in reversed(graph.nodes):
        is_last = node in found and not found.intersection(node.users)
        if is_last and node.target not in MATMULS and not nodes.is_item(node):
            is_wider = value(node).itemsize > tree_leaves(value(latest[node]))[0].itemsize
            is_part = not _has_size_of(node, latest[node])
            if (
                node.target in VIEWS
                or is_part
                or (is_wider and graph.output_node() not in node.users)
            ):
                found.remove(node)
    return found


def _keeps_elements(node: Node, source: Node) -> bool:
    """Whether a node has one element for each of `source`, or splits or joins rows' halves."""
    if node.target in (aten.slice.Tensor, aten.cat.default):
        short, long = sorted(value(one).shape[-1] for one in (node, source))
        return bool(long == 2 * short)
    if nodes.is_elementwise(node):
        return _has_size_of(node, source)
    return nodes.is_item(node) or node.target in nodes.RESHAPES


def _has_size_of(node: Node, other: Node) -> bool:
    first, second = (tree_leaves(value(one))[0].numel() for one in (node, other))
    return bool(statically_known_true(first == second))


def _prologues(graph: fx.Graph, fit: Container[Node], epilogues: set[Node]) -> set[Node]:
    """The quantisers, what leads to them or to a matmul's codes, and the views that those read."""
    leading: set[Node] = set()
    views: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in fit:
            continue
        if node.target in ANCHORS:
            if nodes.takes_codes(node):
                leading.add(node)
        elif leading.intersection(node.users):
            leading.add(node)
        elif node.target in VIEWS and any(u in epilogues or u in views for u in node.users):
            views.add(node)
    return leading | views


def _stages(graph: fx.Graph, chosen: set[Node], epilogues: set[Node]) -> dict[Node, int]:
    """Number the nodes so that no path between two chosen ones of a number leaves those."""
    stages: dict[Node, int] = {}
    in_series: dict[Node, int] = {}
    for node in graph.nodes:
        reached = [
            (stages[source] + 1, 0)
            if source in chosen and node not in chosen
            else (stages[source], in_series[source])
            for source in node.all_input_nodes
        ]
        stage, count = max(reached, default=(0, 0))
        count += node in chosen and node.target in MATMULS
        stages[node], in_series[node] = (
            (stage, count) if count <= _MOST_IN_SERIES else (stage + 1, 1)
        )
    # A prologue waits until it is needed.
    for node in reversed(graph.nodes):
        can_wait = node in chosen and (node not in epilogues or node.target in VIEWS)
        if can_wait and node.users and chosen.issuperset(node.users):
            stages[node] = min(stages[user] for user in node.users)
    return stages | {node: stages[node.args[0]] for node in chosen if nodes.is_item(node)}
