"""The float64 result that every timed call is checked against."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fp8_iree.errors import Error
from fp8_iree.measure.timing import import_torch
from fp8_iree.runtime import arrays
from fp8_iree.runtime.program import Program

#: The error allowed an element beyond its rounding, relative to the typical size of such a sum.
_TOLERANCE = {"precise": 2e-3, "fast": 1e-1}
#: The error that shows a peer to be called wrongly. Some round their scales to bf16.
_MOST_PEER_ERROR = 1e-2


def checked_error(who: str, result: Any, wanted: Any, most: float) -> float:
    """The relative L2 error of a contender's result, which must be under `most`."""
    error = float((result.float() - wanted.float()).norm() / wanted.float().norm())
    if not error < most:
        raise Error(f"'{who}' is wrong: its relative error is {error:.2g}")
    return error


class BoundCall:
    """Runs a program on tensors that are wrapped once."""

    def __init__(self, program: Program, inputs: Sequence[Any], *results: Any) -> None:
        self._program, self._results = program, results
        self._inputs, self._out = (
            tuple(map(arrays.to_device, tensors)) for tensors in (inputs, results)
        )

    def __call__(self) -> Any:
        self._program(*self._inputs, out=self._out)
        return self._results if len(self._results) > 1 else self._results[0]

    def afresh(self) -> Any:
        """Call after filling the results with NaNs, so that an unwritten element shows."""
        torch = import_torch()
        for result in self._results:
            result.view(-1).view(torch.uint8).fill_(0xFF)
            if result.is_cuda:
                torch.cuda.synchronize()
        return self()


class Checker(ABC):
    """A matmul's operands, which know what it must give. `subject` names it in messages."""

    def __init__(self, subject: object, dtype: Any, accumulate: str = "precise") -> None:
        #: The result's type.
        self.dtype = dtype
        self._subject, self._tolerance = subject, _TOLERANCE[accumulate]

    @abstractmethod
    def dequantised(self, name: str) -> Any:
        """The operand "a" or "b" in float64, with K along its rows."""

    @abstractmethod
    def epilogue(self, sums: Any) -> Any: ...

    @abstractmethod
    def bind(self, program: Program) -> BoundCall: ...

    @cached_property
    def _expected(self) -> tuple[Any, Any]:
        """The exact result, and the error that each element may have."""
        a, b = map(self.dequantised, "ab")
        exact = self.epilogue(a @ b.T)
        if not self.dtype.is_floating_point:
            return exact, 0
        typical = a.norm(dim=1)[:, None] * b.norm(dim=1) / a.shape[1] ** 0.5
        rounding = exact.abs() * import_torch().finfo(self.dtype).eps / 2
        return exact, rounding + typical * self._tolerance

    @property
    def exact(self) -> Any:
        return self._expected[0]

    def relative_error(self, result: Any) -> float:
        return float((result - self.exact).norm() / self.exact.norm())

    def check(self, result: Any, who: str) -> None:
        exact, allowed = self._expected
        right = (result - exact).abs() <= allowed
        if not right.all():
            first = (~right).nonzero()[0].tolist()
            wrong = f"{int((~right).sum())} elements, first at {first}"
            raise Error(f"{who} is wrong on {self._subject} in {wrong}")

    def check_peer(self, result: Any, who: str) -> None:
        if not (error := self.relative_error(result)) < _MOST_PEER_ERROR:
            raise Error(f"{who} has a relative error of {error:.1e} on {self._subject}")

    def checked_call(self, program: Program) -> BoundCall:
        call = self.bind(program)
        self.check(call.afresh(), "fp8_iree")
        return call
