"""Evaluates an input program in float64 numpy, with the range in which a right result lies.

It reads the program as it was written and shares nothing with the compiler's matchers, so that it
catches a wrong match. docs/numerics.md says what the ranges allow for.
"""

from fp8_iree.check.reference.comparison import Comparison, compare
from fp8_iree.check.reference.estimates import Estimate
from fp8_iree.check.reference.interpreter import Reference
from fp8_iree.check.reference.sums import Accumulation

__all__ = ["Accumulation", "Comparison", "Estimate", "Reference", "compare"]
