"""Cuts an exported graph at the model's layers, so that equal layers are compiled only once."""

import operator
from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor, fx
from torch.fx import Node

from fp8_iree.torch.exporting.weights import is_part

#: The fewest equal layers that share their code. Fewer are inlined, which lets more ops fuse.
_FEWEST_SHARING = 3
#: The fewest ops in a layer that shares its code. A call would cost as much as a smaller one.
_FEWEST_OPS = 32


@dataclass(frozen=True)
class Segment:
    """Nodes of a graph, in order, that form one function."""

    nodes: tuple[Node, ...]

    @cached_property
    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        read = (source for node in self.nodes for source in node.all_input_nodes)
        return [node for node in dict.fromkeys(read) if node not in own and node.op != "get_attr"]

    @cached_property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    @cached_property
    def key(self) -> Hashable:
        """A value that two segments share only if they compute the same function."""
        numbers = {node: number for number, node in enumerate([*self.inputs, *self.nodes])}

        def number(node: Node) -> str:
            if node in numbers:
                return f"%{numbers[node]}"
            held = operator.attrgetter(node.target)(node.graph.owning_module)
            # The graph of a region, such as one under `no_grad`, is known by its code.
            is_graph = isinstance(held, fx.GraphModule)
            return repr([part.code for part in held.modules()] if is_graph else node.target)

        calls = [(n.target, repr(fx.map_arg((n.args, n.kwargs), number))) for n in self.nodes]
        types = [type_text(node.meta["val"]) for node in self.inputs]
        return *types, *calls, *map(number, self.outputs)

    def module(self) -> fx.GraphModule:
        """The segment as a function from its inputs to its outputs."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, lambda n: copies.get(n) or graph.node_copy(n))
        graph.output([copies[node] for node in self.outputs])
        return fx.GraphModule(self.nodes[0].graph.owning_module, graph)


def type_text(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}{value.stride()}"
    return repr(value)


def whole(graph: fx.Graph) -> Segment:
    return Segment(tuple(n for n in graph.nodes if n.op == "call_function" and not is_part(n)))


def split(graph: fx.Graph, weights: Container[Node]) -> list[Segment]:
    """The graph as its repeated layers, and the runs of nodes between them."""
    runs = [Segment(tuple(nodes)) for _, nodes in groupby(whole(graph).nodes, _layer_of)]
    counts = Counter(run.key for run in runs if _can_share(run, weights))
    segments: list[Segment] = []
    for is_shared, group in groupby(runs, lambda run: counts[run.key] >= _FEWEST_SHARING):
        alike = list(group)
        segments += alike if is_shared else [Segment(sum((run.nodes for run in alike), ()))]
    return segments


def _layer_of(node: Node) -> str | None:
    """The name of the outermost member of a `ModuleList` or a `Sequential` that holds a node."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return next((path for path in paths if path.rpartition(".")[2].isdigit()), None)


def _can_share(layer: Segment, weights: Container[Node]) -> bool:
    """Whether a layer loses nothing by taking its weights as arguments.

    It would if it transposed or quantised a matrix, which is otherwise done once, ahead of time.
    """

    def is_matrix(node: Node) -> bool:
        return viewed(node) in weights and node.meta["val"].squeeze().dim() > 1

    def prepares_weights(node: Node) -> bool:
        sources = node.all_input_nodes
        is_constant = all(viewed(source) in weights for source in sources)
        return is_constant and any(map(is_matrix, sources)) and not _is_view(node)

    return (
        len(layer.nodes) >= _FEWEST_OPS
        and all(isinstance(node.meta.get("val"), Tensor | torch.SymInt) for node in layer.inputs)
        and all(isinstance(node.meta.get("val"), Tensor) for node in layer.outputs)
        and all(node.meta["val"].is_contiguous() for node in layer.inputs if node in weights)
        and not any(map(prepares_weights, layer.nodes))
    )


def viewed(node: Node) -> Node:
    """The node whose memory `node` may be a view of, or else `node` itself."""
    while _is_view(node) or _may_alias(node):
        node = node.all_input_nodes[0]
    return node


def _is_view(node: Node) -> bool:
    is_copy = str(node.target).startswith(("aten.to.", "aten.contiguous."))
    return (_may_alias(node) and not is_copy) or "_assert" in str(node.target)


def _may_alias(node: Node) -> bool:
    if node.target is operator.getitem:
        return _may_alias(node.args[0])
    is_op = isinstance(node.target, torch._ops.OpOverload) and not is_part(node)
    return is_op and any(result.alias_info for result in node.target._schema.returns)
