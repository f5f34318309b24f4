"""Runs cases on a target and a device, and judges them against the float64 reference."""

import warnings
import zlib
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import pytest
from programs import Function, module_text

import fp8_iree
from compiler_plugin.targets import TARGETS, Gpu
from fp8_iree.check.reference import Accumulation, Reference, compare

#: For a test that means nothing on the CPU.
GPUS_ONLY = pytest.mark.targets(*(each.name for each in TARGETS if isinstance(each, Gpu)))


def by_default_on(*targets):
    """The mark for a table's row that a default run takes on these targets, or else leaves out."""
    return pytest.mark.usually(*targets) if targets else pytest.mark.extended


@dataclass(frozen=True)
class Backend:
    target: str
    device: str
    #: Only fill the cache, for a machine that has the device and no compiler.
    prepare: bool = False

    def compile(self, mlir, **options):
        """A test compiles once and before all else, since `--prepare` ends it here."""
        compiled = _compile(mlir, self.target, self.device, **options)
        if isinstance(compiled, fp8_iree.Error):
            raise compiled
        if self.prepare:
            pytest.skip("compiled only")
        return compiled


@cache
def _compile(mlir, target, device, **options):
    try:
        with warnings.catch_warnings(action="ignore", category=fp8_iree.SlowPathWarning):
            program = fp8_iree.compile(mlir, target, device=device, **options)
    except fp8_iree.Error as error:
        return error  # kept, so that the other cases of a module do not compile it again
    source = mlir if isinstance(mlir, bytes) else mlir.encode()
    rounding = Accumulation.of(target, options.get("accumulate", "precise"), device)
    return Compiled(program, Reference(source), rounding)


@dataclass(frozen=True)
class Compiled:
    program: fp8_iree.Program
    reference: Reference
    rounding: Accumulation

    def run(self, function, inputs, shapes):
        """The results, written over a NaN or an unlikely integer, so that a gap shows."""
        types = self.program.signature(function).results
        outs = tuple(poisoned(s, each.dtype) for s, each in zip(shapes, types, strict=True))
        return self.program(*inputs, out=outs, function=function)

    def check(self, function, inputs, exact=False):
        """With `exact`, sums may have no error. Gives the results and how each compares."""
        expected = self.reference(function, inputs, Accumulation.EXACT if exact else self.rounding)
        if exact:
            results = self.run(function, inputs, [each.shape for each in expected])
        else:
            # The entry point that allocates its results is code of its own.
            results = self.program(*inputs, function=function)
            results = results if isinstance(results, tuple) else (results,)
        comparisons = [compare(*pair) for pair in zip(results, expected, strict=True)]
        shapes = [each.shape for each in inputs]
        for number, each in enumerate(comparisons):
            assert each.passed, f"result {number} {each.summary}; the arguments are {shapes}"
        return results, comparisons


def poisoned(shape, dtype):
    return np.full(shape, 0x55 if dtype.kind in "biu" else np.nan, np.float32).astype(dtype)


@dataclass(frozen=True)
class Case:
    suite: "Suite"
    function: Function
    #: A run for each: the values of the dynamic sizes.
    sizes: tuple = ({},)
    #: How many matmuls must be raised, and part of the reason for one that must not be.
    raised: int = 1
    left: str | None = None
    #: Ops that must be in an epilogue, and the block scales that the matmuls must have.
    fused: tuple = ()
    block_scales: tuple = ()
    #: The first matmul's formats, where they matter, and all the zero points.
    operands: tuple = ()
    zero_points: tuple = ()
    #: Whether matmuls write the function's results themselves.
    complete: bool = True
    #: On a GPU, how many quantisers are outside the matmuls.
    quantisers: int | None = None
    #: Whether it is complete only through `merge`, which does nothing on the CPU.
    merges: bool = False
    #: On a GPU, how many kernels compute a pair of matmuls.
    pairs: int | None = None
    #: Tensor cores do not, where the program makes large codes of the small integers.
    sums_exactly: bool = True

    def run(self, backend, checks_record=True):
        compiled = backend.compile(self.suite.text, **self.suite.options)
        name = self.function.name
        if checks_record:
            self._check_record(compiled.program.signature(name), backend.target)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        for sizes in self.sizes:
            for integers in (True, False):
                compiled.check(
                    name, self.function.inputs(sizes, integers, rng), integers and self.sums_exactly
                )

    def _check_record(self, signature, target):
        raised = [each for each in signature.matmuls if "left_to_iree" not in each]
        reasons = [each["left_to_iree"] for each in signature.matmuls if each not in raised]
        if self.zero_points and target != "cpu":
            raised = raised[-1:]  # those before it sum rows for its epilogue
        assert len(raised) + sum(each["paired"] for each in raised) == self.raised, reasons
        assert any(self.left in each for each in reasons) if self.left else not reasons, reasons

        def listed(key):
            return [item for each in raised for item in each[key] * (1 + each["paired"])]

        assert set(self.fused) <= set(listed("fused"))
        assert [each.partition("[")[2][:-1] for each in listed("block_scales")] == [
            *self.block_scales
        ]
        formats = [each.partition("[")[0] for each in listed("operands")]
        assert formats[: len(self.operands)] == [*self.operands]
        if target == "cpu":
            assert listed("zero_points") == [*self.zero_points]
        assert all(each["kernels"] or target == "cpu" for each in raised)
        if self.pairs is not None and target != "cpu":
            assert sum(each["paired"] for each in raised) == self.pairs
        quantisers = signature.quantisers
        if self.quantisers is not None and target != "cpu":
            assert len(quantisers) == self.quantisers, quantisers
        if self.complete and (raised or quantisers) and (target != "cpu" or not self.merges):
            results = [item for each in (*raised, *quantisers) for item in each["results"]]
            written = {each.partition("[")[0] for each in results}
            assert {each.element for each in self.function.results} <= written


@dataclass
class Suite:
    """Cases that are compiled as one module, since most of a small compile is fixed cost."""

    options: dict = field(default_factory=dict)
    #: Too large for the CPU and for the simulator.
    hardware_only: bool = False
    #: The GPUs that a default run simulates them on, between spaces, if fewer than usual.
    simulated_on: str | None = None
    cases: list = field(default_factory=list)

    def case(self, name=None, **expectations):
        """Decorates a function that takes a `Function` and gives its results."""

        def add(build):
            self.cases.append(Case(self, Function(name or build.__name__, build), **expectations))
            return build

        return add

    @property
    def marks(self):
        usual = (
            [pytest.mark.usually("cpu", *self.simulated_on.split())] if self.simulated_on else []
        )
        return [pytest.mark.hardware] * self.hardware_only + usual

    @cached_property
    def text(self):
        return module_text([each.function for each in self.cases])


def cases_of(*suites):
    """Parametrises a test's `case` argument."""
    cases = [
        pytest.param(case, id=case.function.name, marks=suite.marks)
        for suite in suites
        for case in suite.cases
    ]
    return pytest.mark.parametrize("case", cases)
