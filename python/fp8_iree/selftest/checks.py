"""The checks themselves. Each runs in a child process, and raises `Error` if it fails."""

import numpy as np

from compiler_plugin.layers import Experts
from fp8_iree import api
from fp8_iree.check.reference import Accumulation, Reference, compare
from fp8_iree.errors import Error
from fp8_iree.runtime.signature import Signature
from fp8_iree.selftest import inputs
from fp8_iree.selftest.families import Family, Subject


def check_family(subject: Subject, family: Family) -> str:
    """Compare a family's results with the reference's, and describe the kernel that gave them.

    It is called twice, on other data, since a kernel may leave state for its next launch.
    """
    request = subject.request(family)
    program = api.compile_request(request, subject.device)
    signature = program.signature()
    reference = Reference(request.source, rounds_powers=bool(signature.attentions))
    kernel = _describe(signature)
    # Experts quantise their hidden values to large codes, whose sums are not exact.
    quantises = isinstance(family.layer.steps[0], Experts)
    usual = Accumulation.of(subject.target, request.options.accumulate, subject.device)
    rounding = usual if quantises else Accumulation.EXACT
    for seed in range(2):
        arguments = inputs.arguments(family.layer, seed)
        expected = reference("main", arguments, rounding)
        # All ones is a NaN, so an element that no kernel writes shows.
        results = tuple(
            np.full(wanted.shape, -1, f"i{type.dtype.itemsize}").view(type.dtype)
            for wanted, type in zip(expected, signature.results, strict=True)
        )
        program(*arguments, out=results)
        for number, comparison in enumerate(map(compare, results, expected)):
            if not comparison.passed:
                raise Error(f"result {number} of {kernel} {comparison.summary}")
    return kernel


def _describe(signature: Signature) -> str:
    records = [*signature.matmuls, *signature.attentions]
    for record in records:
        if reason := record.get("left_to_iree"):
            raise Error(f"no kernel of ours was used: {reason}")
    kernels = [kernel for record in records for kernel in record["kernels"]]
    if len(kernels) == 1:
        return f"{kernels[0]['instruction']} {'x'.join(map(str, kernels[0]['tile']))}"
    return f"{len(kernels)} kernels" if kernels else "a quantiser"
