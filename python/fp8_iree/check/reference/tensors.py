"""Evaluates the ops that make, reshape, slice and join tensors."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from fp8_iree.check.reference import codes
from fp8_iree.check.reference.estimates import Array, Estimate, moved
from fp8_iree.check.reference.syntax import Op

Handler = Callable[[Op, list[Estimate]], Estimate]

#: The value with which MLIR marks the entries of a static list that come from operands.
_DYNAMIC = -(2**63)


def _mixed(static: Sequence[int | None], dynamic: Iterator[Estimate]) -> list[int]:
    return [int(next(dynamic)) if size is None or size == _DYNAMIC else size for size in static]


def _result_shape(op: Op, operands: list[Estimate]) -> list[int]:
    """The result's shape, for an op whose last operands are the result's dynamic sizes."""
    return _mixed(op.shapes[0], iter(operands[len(operands) - op.shapes[0].count(None) :]))


def _empty(op: Op, operands: list[Estimate]) -> Estimate:
    zero = Estimate.of(0, op.elements[0])
    return zero.map(partial(np.broadcast_to, shape=_result_shape(op, operands)))


def _splat(op: Op, operands: list[Estimate]) -> Estimate:
    return operands[0].map(partial(np.broadcast_to, shape=_result_shape(op, operands)))


def _reshape(op: Op, operands: list[Estimate]) -> Estimate:
    return operands[0].map(lambda array: array.reshape(_result_shape(op, operands)))


def _collapse(op: Op, operands: list[Estimate]) -> Estimate:
    reassociation, shape = op.attributes["reassociation"], operands[0].shape
    sizes = [math.prod(shape[dim] for dim in dims) for dims in reassociation]
    return operands[0].map(lambda array: array.reshape(sizes))


def _bitcast(op: Op, operands: list[Estimate]) -> Estimate:
    cast = operands[0].map(partial(codes.bitcast, source=op.given[0], target=op.elements[0]))
    return cast if op.name == "tensor.bitcast" else _reshape(op, [cast, *operands[1:]])


def _window(op: Op, dynamic: Sequence[Estimate]) -> tuple[tuple[slice, ...], list[int]]:
    rest = iter(dynamic)
    offsets, sizes, strides = (
        _mixed(op.attributes[f"static_{name}"], rest) for name in ("offsets", "sizes", "strides")
    )
    spans = zip(offsets, sizes, strides, strict=True)
    return tuple(slice(start, start + size * step, step) for start, size, step in spans), sizes


def _extract_slice(op: Op, operands: list[Estimate]) -> Estimate:
    window, sizes = _window(op, operands[1:])
    dynamic = (n for n, s in zip(sizes, op.attributes["static_sizes"], strict=True) if s < 0)
    shape = [next(dynamic) if size is None else size for size in op.shapes[0]]
    return operands[0].map(lambda array: array[window].reshape(shape))


def _insert_slice(op: Op, operands: list[Estimate]) -> Estimate:
    window, sizes = _window(op, operands[2:])

    def insert(arrays: list[Array]) -> Array:
        whole = arrays[1].copy()
        whole[window] = arrays[0].reshape(sizes)
        return whole

    return moved(insert, operands[:2])


def pad(op: Op, operands: list[Estimate], filler: Estimate) -> Estimate:
    rest = iter(operands[1:])
    low, high = (_mixed(op.attributes[f"static_{end}"], rest) for end in ("low", "high"))
    widths = list(zip(low, high, strict=True))
    return moved(lambda a: np.pad(a[0], widths, constant_values=a[1]), [operands[0], filler])


def _extract(op: Op, operands: list[Estimate]) -> Estimate:
    return operands[0].map(lambda array: array[tuple(index.value for index in operands[1:])])


def _from_elements(op: Op, operands: list[Estimate]) -> Estimate:
    return moved(lambda arrays: np.array(arrays).reshape(_result_shape(op, [])), operands)


HANDLERS: dict[str, Handler] = {
    "tensor.empty": _empty,
    "tensor.splat": _splat,
    "tensor.from_elements": _from_elements,
    "tensor.dim": lambda _, given: Estimate.exactly(given[0].shape[int(given[1])]),
    "tensor.extract": _extract,
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.concat": lambda op, given: moved(
        partial(np.concatenate, axis=op.attributes["dim"]), given
    ),
    "tensor.collapse_shape": _collapse,
    "tensor.reshape": lambda _, given: given[0].map(lambda array: array.reshape(given[1].value)),
    **dict.fromkeys(("tensor.expand_shape", "flow.tensor.reshape"), _reshape),
    **dict.fromkeys(("tensor.bitcast", "flow.tensor.bitcast", "iree_tensor_ext.bitcast"), _bitcast),
    **dict.fromkeys(("tensor.cast", "flow.tensor.tie_shape"), lambda _, given: given[0]),
}
