"""Traces a segment again, into a graph that IREE's importer takes.

The new graph changes nothing in place, and each of our ops in it is a `layer` of the compiler's.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch._functorch._aot_autograd.functional_utils import from_fun, has_data_mutation, to_fun
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from compiler_plugin.layers import Layer
from fp8_iree.torch.exporting.segments import Segment
from fp8_iree.torch.ops import calls

aten = torch.ops.aten

#: The layer and the accumulation mode that each `name` of the op `layer` stands for.
LAYERS: dict[str, tuple[Layer, str]] = {}

calls.LIBRARY.define("layer(Tensor[] inputs, Tensor[] like, str name) -> Tensor[]")
torch.library.register_fake(
    "fp8_iree::layer", lambda _, like, name: list(map(torch.empty_like, like)), lib=calls.LIBRARY
)


@dataclass(frozen=True)
class Traced:
    """A segment's graph. It gives the segment's outputs, then the inputs that it has updated."""

    module: fx.GraphModule
    #: The numbers of the inputs that the segment changes in place.
    updated: list[int]


def trace(segment: Segment, is_imported: Callable[[Any], bool]) -> Traced:
    """Trace a segment, decomposing each op that `is_imported` denies."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if not is_imported(op)}
    table |= {op: partial(_as_layer, op) for op in calls.DESCRIPTIONS} | _DECOMPOSITIONS
    original, examples = segment.module(), [node.meta["val"] for node in segment.inputs]
    updated: list[int] = []

    def functional(*inputs: Any) -> tuple[Any, ...]:
        with FunctionalTensorMode():
            arguments = list(map(to_fun, inputs))
            outputs = fx.Interpreter(original).run(*arguments)
        updated.extend(number for number, x in enumerate(arguments) if has_data_mutation(x))
        return tuple(map(from_fun, [*outputs, *(arguments[number] for number in updated)]))

    with (
        detect_fake_mode(examples) or torch._subclasses.FakeTensorMode(),
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        fx.traceback.preserve_node_meta(),
    ):
        module = make_fx(functional, table, "symbolic")(*examples)
    module.graph.eliminate_dead_code()
    return Traced(module, updated)


def _as_layer(op: Any, *arguments: Any) -> Any:
    call = calls.DESCRIPTIONS[op](*arguments)
    sizes = (getattr(call.layer, axis) for axis in "mnkg")
    layer = Layer.of([size if type(size) is int else None for size in sizes], *call.layer.steps)
    LAYERS[name := repr((layer, call.accumulate))] = layer, call.accumulate
    like = [call.inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in call.results]
    results = torch.ops.fp8_iree.layer(call.inputs, like, name)
    return results if str(op._schema).endswith("[]") else results[0]


def _safe_softmax(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax, but zero where every score is minus infinity, in only two reductions."""
    scores = scores.to(dtype or scores.dtype)
    powers = (
        scores - scores.amax(dim, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    ).exp()
    return powers / powers.sum(dim, keepdim=True).clamp(min=1)


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Drop a slice that keeps everything, whose dynamic size IREE would take for a new one."""
    is_whole = all(type(n) is not torch.SymInt for n in (start, end)) and not start and step == 1
    return aten.alias(x) if is_whole and end in (None, sys.maxsize) else NotImplemented


#: The ops that are decomposed although the torch dialect has them.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._assert_tensor_metadata.default: lambda *_, **__: None,
    aten._safe_softmax.default: _safe_softmax,
    aten.slice.Tensor: _slice,
}
