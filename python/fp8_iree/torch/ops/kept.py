"""Keeps bound calls, and finds the one that serves some tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from fp8_iree.torch.ops.bound import Bound

#: How many bound calls are kept. Each M that a model meets has one, and they are cheap to remake.
_MOST_CALLS = 8192
#: How many calls on tensors of the same shapes have guards.
_MOST_GUARDED = 4

#: An op's tensors, of which some may be `None`.
Tensors = Sequence[Tensor | None]


def key_of(op: Hashable, tensors: Tensors) -> Hashable:
    """A value that two calls of an op share if one bound call serves both."""
    layouts = [
        t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in tensors
    ]
    return op, *layouts


class KeptCalls:
    """Bound calls by their keys.

    Reading a whole key from Python would take a fifth of a call's time. So a repeated call is
    looked up by its shapes, and PyTorch's compiled guards compare the rest.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Bound] = {}
        self._by_shapes: dict[Hashable, tuple[tuple[list[Any], Bound], ...]] = {}

    def get(self, key: Hashable, bind: Callable[[], Bound]) -> Bound:
        """The call that is kept under `key`, which `bind` makes if there is none."""
        bound = self._by_key.get(key)
        if bound is None:
            if len(self._by_key) >= _MOST_CALLS:
                self.clear()
            bound = self._by_key[key] = bind()
        return bound

    def repeat(self, op: Hashable, tensors: Tensors) -> list[Tensor] | None:
        """Make the call that is kept under `key_of(op, tensors)`, if there is one."""
        given = [tensor for tensor in tensors if tensor is not None]
        shapes = op, *[tensor if tensor is None else tensor.shape for tensor in tensors]
        guarded = self._by_shapes.get(shapes, ())
        for guards, call in guarded:
            if all(map(TensorGuards.check, guards, given)):
                return call(given)
        if (bound := self._by_key.get(key_of(op, tensors))) is None:
            return None
        # One guard for all the tensors would refuse a tensor that is passed twice.
        guards = [
            TensorGuards(t, dynamic_dims_sizes=None, dynamic_dims_strides=None) for t in given
        ]
        self._by_shapes[shapes] = ((guards, bound), *guarded)[:_MOST_GUARDED]
        return bound(given)

    def clear(self) -> None:
        self._by_key.clear()
        self._by_shapes.clear()
