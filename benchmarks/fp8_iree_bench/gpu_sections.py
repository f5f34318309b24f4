"""The benchmark's measurements on a GPU. Each lists its cases, so that they can be precompiled."""

import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Protocol

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench import peers
from fp8_iree_bench.cases import FORMS, Case, Shape
from fp8_iree_bench.checking import BoundCall
from fp8_iree_bench.operands import Operands


class Compilable(Protocol):
    def compile(self, target: str | None) -> object: ...


@dataclass(frozen=True)
class Section(ABC):
    """One table of the benchmark."""

    target: str | None
    needs_torch_on_gpu: ClassVar[bool] = True

    @abstractmethod
    def trials(self) -> Sequence[tuple[Compilable, ...]]:
        """The cases that each row of the table measures."""

    @abstractmethod
    def measure(self, *cases: Any) -> Row: ...

    def summary(self, rows: Sequence[Row]) -> Iterator[Row]:
        yield from ()

    def _checked(self, operands: Operands) -> BoundCall:
        return operands.checked_call(operands.case.compile(self.target))

    def _times(self, *cases: Case) -> list[float]:
        return timing.kernel_microseconds([self._checked(Operands(case)) for case in cases])


def speedups_over(peer: str, rows: Sequence[Row], ours: str = "ours") -> Row | None:
    """A summary of the rows that have a time for `peer`, if any has."""
    ratios = [row[peer] / row[ours] for row in rows if peer in row]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratios)
    return {"peer": peer, "cases": len(ratios), "geomean": mean, "worst": min(ratios)}


@dataclass(frozen=True)
class Speed(Section):
    """Kernel time beside the peers', in microseconds."""

    shapes: Sequence[Shape]
    forms: Sequence[str]

    def trials(self) -> Sequence[tuple[Case, ...]]:
        return [(Case(shape, form),) for form, shape in product(self.forms, self.shapes)]

    def measure(self, *cases: Case) -> Row:
        (case,) = cases
        operands = Operands(case)

        def refused(peer: str, reason: str) -> None:
            print(f"{peer} is left out of {case.shape} {case.form}: {reason}", file=sys.stderr)

        ours = self._checked(operands)
        times = timing.microseconds_by_name({"ours": ours, **peers.available(operands, refused)})
        operands.check(ours.afresh(), "fp8_iree, called again,")
        speedup = times[peers.TORCH] / times["ours"] if peers.TORCH in times else None
        return case.label | {"floor": case.floor, "speedup": speedup} | times

    def summary(self, rows: Sequence[Row]) -> Iterator[Row]:
        for form, peer in product((*self.forms, "all"), peers.NAMES):
            taken = [row for row in rows if form in (row["form"], "all")]
            if speedups := speedups_over(peer, taken):
                yield {"form": form} | speedups


@dataclass(frozen=True)
class Accuracy(Section):
    """Relative L2 error against float64, with an f32 result."""

    def trials(self) -> Sequence[tuple[Case, ...]]:
        forms, depths = ("tensor-precise", "tensor-fast"), (1024, 16384, 65536)
        return [(Case((256, 256, k), form, result="f32"),) for form, k in product(forms, depths)]

    def measure(self, *cases: Case) -> Row:
        (case,) = cases
        row = case.label
        for name in ("normal", "uniform"):
            operands = Operands(case, uniform=name == "uniform")
            row[name] = operands.relative_error(operands.bind(case.compile(self.target)).afresh())
        return row


@dataclass(frozen=True)
class Epilogue(Section):
    """What a bias and GELU add to the kernel's time."""

    def trials(self) -> Sequence[tuple[Case, ...]]:
        plain = [Case((4096, 4096, 4096), form) for form in FORMS[2:]]
        return [(case, replace(case, gelu="tanh"), replace(case, gelu="erf")) for case in plain]

    def measure(self, *cases: Case) -> Row:
        plain, tanh, erf = self._times(*cases)
        times = {"plain": plain, "gelu_tanh": tanh, "gelu_erf": erf}
        return cases[0].label | times | {"tanh_ratio": tanh / plain, "erf_ratio": erf / plain}


@dataclass(frozen=True)
class DynamicRows(Section):
    """One module with a dynamic M, against a module compiled for each M."""

    def trials(self) -> Sequence[tuple[Case, ...]]:
        rows = (1, 16, 50, 128, 300, 1024, 2500, 4096)
        static = [Case((m, 7168, 2048), form) for form, m in product(("row-fast", "block"), rows)]
        return [(case, replace(case, dynamic_m=True)) for case in static]

    def measure(self, *cases: Case) -> Row:
        static, dynamic = self._times(*cases)
        return cases[0].label | {"static": static, "dynamic": dynamic, "ratio": dynamic / static}


@dataclass(frozen=True)
class Overhead(Section):
    """A whole call's wall time beyond its kernel's, with arguments and result on the device."""

    def trials(self) -> Sequence[tuple[Case, ...]]:
        return [
            (Case((2048, 2048, 2048), "row-precise"),),
            (Case((4096, 4096, 4096), "block"),),
            (Case((1024, 7168, 2048), "block", dynamic_m=True),),
        ]

    def measure(self, *cases: Case) -> Row:
        call = self._checked(Operands(cases[0]))
        walls = []
        for _ in range(1000):
            start = time.perf_counter()
            call()
            walls.append((time.perf_counter() - start) * 1e6)
        # Back-to-back calls find their operands in L2, so the kernel is timed that way too.
        (kernel,), wall = timing.kernel_microseconds([call], cold=False), statistics.median(walls)
        return cases[0].label | {"kernel": kernel, "call": wall, "overhead": wall - kernel}
