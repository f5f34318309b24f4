"""Times the legal kernels of each matmul in a program, and stores the winners."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu
from fp8_iree import api
from fp8_iree.check import examples
from fp8_iree.compiler import cache, explanation, tuning_store
from fp8_iree.compiler.request import Request
from fp8_iree.errors import CompileError, Error
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree.runtime import arrays
from fp8_iree.runtime.program import Program
from fp8_iree.runtime.signature import Signature, choose_function

#: The relative error allowed between two kernels' results. Kernels sum in different orders, and in
#: fast mode with few bits, but a broken one is far beyond this.
_AGREEMENT = 0.05


@dataclass(frozen=True)
class Tuner:
    """Times the candidate kernels of each matmul in one function of a program."""

    request: Request
    function: str | None
    #: How many kernels of each matmul to time, best predicted first; all, if `None`.
    limit: int | None

    @property
    def target(self) -> Gpu:
        if not isinstance(self.request.options.target, Gpu):
            raise CompileError("only a GPU target has kernels to tune; name one with --target")
        return self.request.options.target

    def candidates(self) -> list[Row]:
        """List each matmul's kernels, best predicted first.

        The ranking is cached, like the kernels, so that a machine with no compiler can tune.
        """
        request, options = self.request, replace(self.request.options, target=self.target, tuned={})

        def build() -> bytes:
            untuned = replace(request, options=options)
            problems = untuned.run("compiler_plugin.driver:problems")
            # Only the function that is timed can tell its matmuls' kernels apart.
            functions = explanation.signatures(untuned)
            timed = choose_function({one.name: one for one in functions}, self.function)
            keys = {matmul.get("key") for matmul in timed.matmuls}
            ranks = {p.key: selection.rank(p, options) for p in problems if p.key in keys}
            return json.dumps(ranks).encode()

        ranked = json.loads(cache.fetch(("ranked", options, self.function), request.source, build))
        if not ranked:
            raise CompileError("the program has no FP8 matmul to tune")
        if dynamic := next((problem for problem in ranked if "?" in problem), None):
            raise CompileError(f"tuning needs static sizes, and this matmul has none: {dynamic}")
        return [
            {"problem": problem, "config": config, "predicted_us": predicted}
            for problem, kernels in ranked.items()
            for config, predicted in kernels[: self.limit]
        ]

    def program(self, row: Row) -> Program:
        """Compile the program with a row's kernel for its matmul, and the cost model's choice for
        the others.
        """
        tuned = {row["problem"]: KernelConfig.parse(row["config"])}
        request = replace(self.request, options=replace(self.request.options, tuned=tuned))
        return api.compile_request(request, function=self.function)

    def run(self) -> list[Row]:
        """Time the whole program with each candidate, in microseconds, and sort fastest first."""
        timing.torch_on_gpu()
        rows = self.candidates()
        first = self.program(rows[0])
        inputs = list(_random_inputs(first.signature()))
        expected = [result.to_host() for result in _as_tuple(first(*inputs))]
        out = tuple(arrays.empty(result.shape, result.dtype) for result in expected)
        for row in tqdm(rows, "timing", leave=False, disable=None):
            program = self.program(row)
            for want, got in zip(expected, _as_tuple(program(*inputs)), strict=True):
                if not _agrees(want, got.to_host()):
                    raise Error(f"the kernel {row['config']} disagrees with the default one")
            (row["us"],) = timing.kernel_microseconds([partial(program, *inputs, out=out)])
        return sorted(rows, key=lambda row: (row["problem"], row["us"]))

    def store_winners(self, rows: list[Row]) -> Iterator[str]:
        for problem in dict.fromkeys(row["problem"] for row in rows):
            best = min(
                (row for row in rows if row["problem"] == problem), key=lambda row: row["us"]
            )
            path = tuning_store.save(
                self.target, problem, KernelConfig.parse(best["config"]), best["us"]
            )
            yield f"stored {best['config']} for {problem} in {path}"


def _random_inputs(signature: Signature) -> Iterator[Any]:
    for type, array in zip(signature.arguments, examples.arguments(signature, 0), strict=True):
        yield array if type.shape is None else arrays.to_device(array)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _agrees(want: np.ndarray[Any, Any], got: np.ndarray[Any, Any]) -> bool:
    want, got = want.astype(np.float64), got.astype(np.float64)
    # Where some results overflow, two right kernels may differ in which do.
    if not np.isfinite(want).all():
        want, got = (np.nan_to_num(array, posinf=0, neginf=0) for array in (want, got))
    return bool(np.linalg.norm(got - want) <= _AGREEMENT * np.linalg.norm(want))
