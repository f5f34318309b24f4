"""Lets gfx942 multiply a layer's E4M3FN weights as they are stored, with no copy of them.

Its matrix unit takes E4M3FNUZ, which reads every byte of E4M3FN as half its value, but for negative
zero and NaN. Codes without those two are *portable*, and making a zero positive changes no value.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from compiler_plugin.targets import Gpu, Target, find_target
from fp8_iree.compiler.request import Request
from fp8_iree.runtime.streams.plan import Plan
from fp8_iree.torch.ops.bound import Results
from fp8_iree.torch.ops.on_stream import OnStream

_FORMAT, _NEGATIVE_ZERO, _NAN = "f8E4M3FN", 0x80, 0x7F
#: For each tensor of codes, the version of it that was looked at, and whether that was portable.
_seen = WeakTensorKeyDictionary()


def _recodes(target: Target) -> bool:
    return isinstance(target, Gpu) and target.multiplied_as(_FORMAT) != _FORMAT


def promising(request: Request, weights: Sequence[int]) -> Request:
    """The request with the promise that these arguments are portable, if its target gains by it."""
    if not _recodes(request.options.target):
        return request
    return replace(request, options=replace(request.options, portable_arguments=tuple(weights)))


def promised(plan: Plan, weights: Sequence[int]) -> list[int]:
    """Those of `weights` that a plan from `promising` needs to be portable."""
    signature = plan.signature
    needs = _recodes(find_target(signature.target))
    return [
        number for number in weights if needs and signature.arguments[number].element == _FORMAT
    ]


def forget(codes: Tensor) -> None:
    """Say that codes were written in a way that may not have changed their version."""
    _seen.pop(codes, None)


def _make_portable(codes: Tensor) -> bool:
    """Make the codes' zeros positive, once, and say whether they are then portable."""
    if codes.is_inference():  # which has no version, so that no write to it could be noticed
        return False
    version, is_portable = _seen.get(codes, (None, False))
    if version != codes._version:
        if codes.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        bits = codes.data.view(torch.uint8)
        bits.masked_fill_(bits == _NEGATIVE_ZERO, 0)
        _seen[codes] = codes._version, (is_portable := not ((bits & _NAN) == _NAN).any())
    return bool(is_portable)


class WithPortableWeights(OnStream):
    """A call that keeps a plan's promise, or else takes kernels that recode as they load."""

    def __init__(
        self,
        views: Sequence[Tensor],
        results: Results,
        plan: Plan,
        weights: Sequence[int],
        general: Callable[[], Plan],
    ) -> None:
        super().__init__(views, results, plan)
        self._weights, self._results, self._compile = weights, results, general
        self._dtypes = [view.dtype for view in views]

    @cached_property
    def _general(self) -> OnStream:
        like = zip(self._views, self._dtypes, strict=True)
        views = [
            torch.empty_strided(*view, dtype=dtype, device=self._device) for view, dtype in like
        ]
        return OnStream(views, self._results, self._compile())

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        if all(_make_portable(tensors[number]) for number in self._weights):
            return super().__call__(tensors)
        return self._general(tensors)
