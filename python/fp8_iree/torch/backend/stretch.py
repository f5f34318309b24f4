"""A stretch as a function of its own, and the op that calls its compiled form."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fp8_iree.errors import CompileError
from fp8_iree.torch.backend import nodes
from fp8_iree.torch.backend.nodes import add_node, aten, flat_shape, value
from fp8_iree.torch.exporting import segments
from fp8_iree.torch.exporting.segments import Segment
from fp8_iree.torch.ops import calls, layer_ops
from fp8_iree.torch.ops.bound import Bound, Results


@dataclass(frozen=True)
class _Installed:
    """What a `name` of the op stands for."""

    compiled: calls.Compiled
    input_shapes: list[list[int]]
    #: The symbols that the op's `sizes` give values to.
    symbols: list[Any]
    #: Each result's shape, as integers and expressions of those symbols, and its type.
    results: list[tuple[list[Any], torch.dtype]]
    #: The numbers of the inputs that are layers' weights, and how to compile for any other codes.
    weights: list[int]
    general: Callable[[], calls.Compiled]

    def results_for(self, sizes: Sequence[Any]) -> Results:
        known = dict(zip(self.symbols, sizes, strict=True))

        def evaluate(size: Any) -> Any:
            return size if type(size) is int else sympy_interp(PythonReferenceAnalysis, known, size)

        return [(tuple(map(evaluate, shape)), dtype) for shape, dtype in self.results]

    def bind(self, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Bound:
        views = list(map(Tensor.view, inputs, self.input_shapes))
        results = self.results_for(sizes)
        return calls.bind_compiled(self.compiled, views, results, self.weights, self.general)


_INSTALLED: dict[str, _Installed] = {}


def _kernel(inputs: list[Tensor], sizes: list[int], name: str) -> list[Tensor]:
    key = name, *sizes, *[(tensor.shape, tensor.stride()) for tensor in inputs]
    return calls.kept.get(key, lambda: _INSTALLED[name].bind(inputs, sizes))(inputs)


def _fake(inputs: list[Tensor], sizes: list[Any], name: str) -> list[Tensor]:
    results = _INSTALLED[name].results_for(sizes)
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in results]


calls.LIBRARY.define(
    "stretch(Tensor[] inputs, SymInt[] sizes, str name) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides],
)
calls.LIBRARY.impl("stretch", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("fp8_iree::stretch", _fake, lib=calls.LIBRARY)


class Stretch(Segment):
    """Nodes of a graph that one compiled function is to replace. They need not be consecutive."""

    @cached_property
    def inputs(self) -> list[Node]:
        read = (source for node in self.nodes for source in nodes.tensor_inputs(node))
        return [node for node in dict.fromkeys(read) if node not in self.nodes]

    @cached_property
    def weights(self) -> list[int]:
        """The numbers of the inputs that hold the codes of our layers' weights."""
        codes = {node.args[1] for node in self.nodes if node.target is layer_ops.linear}
        return [number for number, node in enumerate(self.inputs) if node in codes]

    @property
    def device(self) -> torch.device:
        return value(self.inputs[0]).device

    @cached_property
    def sizes(self) -> dict[Any, Node | None]:
        """For each symbol in the results' shapes, the graph's argument that gives its value."""
        arguments = self.nodes[0].graph.find_nodes(op="placeholder")
        given = {value(n).node.expr: n for n in arguments if isinstance(value(n), torch.SymInt)}
        needed = sorted(free_symbols(list(map(value, self.outputs))), key=str)
        return {symbol: given.get(symbol) for symbol in needed}

    def check_sizes(self) -> None:
        if None in self.sizes.values():
            raise CompileError("a dynamic size is not among the graph's arguments")

    @cached_property
    def function(self) -> Segment:
        """The nodes in a graph of their own, with each tensor's dynamic dimensions joined in one.

        Each has its number in the stretch as its source line, so that the compiler can name it.
        """
        graph, copies = fx.Graph(), dict[Node, Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder(f"input_{len(copies)}")
            copies[node].meta["val"] = value(node).view(flat_shape(value(node).shape))
        for number, node in enumerate(self.nodes, 1):
            copies[node] = _flat_copy(node, graph, copies)
            for copy in (copies[node], *copies[node].all_input_nodes):
                copy.meta.setdefault("stack_trace", f'File "{node.target}", line {number}, in')
        graph.output([copies[node] for node in self.outputs])
        return segments.whole(fx.GraphModule({}, graph).graph)

    def install(
        self, compiled: calls.Compiled, general: Callable[[], calls.Compiled], options: object
    ) -> None:
        """Replace the nodes by a call. Nodes that read its results may then come too early."""
        graph, outputs = self.nodes[0].graph, self.outputs
        results = [(list(map(_expression, value(n).shape)), value(n).dtype) for n in outputs]
        # Inductor's cache holds the name, so it must be the same in every process.
        description = self.function.key, results, self.device, options
        name = hashlib.sha256(repr(description).encode()).hexdigest()[:32]
        shapes = [flat_shape(value(node).shape) for node in self.inputs]
        _INSTALLED[name] = _Installed(
            compiled, shapes, list(self.sizes), results, self.weights, general
        )
        with graph.inserting_before(self.nodes[-1].next):
            op = torch.ops.fp8_iree.stretch.default
            call = add_node(graph, op, self.inputs, list(self.sizes.values()), name)
            # Each output stays the same node, since other stretches may have it as an input.
            for number, node in enumerate(outputs):
                call.append(node)
                node.target, node.args, node.kwargs = operator.getitem, (call, number), {}
                node.meta = {"val": value(call)[number]}
        for node in reversed(self.nodes):
            if node not in outputs:
                graph.erase_node(node)


def _expression(size: Any) -> Any:
    return int(size) if is_concrete_int(size) else size.node.expr


def _flat_copy(node: Node, graph: fx.Graph, copies: dict[Node, Node]) -> Node:
    """Add a copy of a node to a graph whose tensors have their `flat_shape`."""
    source, tensor = copies[node.all_input_nodes[0]], value(node)
    if node.target in nodes.RESHAPES:
        return add_node(graph, aten.reshape.default, source, flat_shape(tensor.shape))
    if node.target is aten.expand.default:
        return add_node(graph, node.target, source, flat_shape(tensor.shape))
    args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
    if node.target in (aten.slice.Tensor, aten.cat.default):
        args = args[0], -1, *args[2:]
    elif node.target in nodes.REDUCTIONS and len(args) > 1:
        args = source, nodes.reduced_dimensions(node)[-value(source).dim() :], *args[2:]
    copy = add_node(graph, node.target, *args, **kwargs)
    if isinstance(tensor, Tensor) and value(copy).dim() != len(flat_shape(tensor.shape)):
        return add_node(graph, aten.reshape.default, copy, flat_shape(tensor.shape))
    return copy
