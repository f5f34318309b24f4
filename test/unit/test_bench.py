"""The parts of the benchmark and the tuner that need no GPU."""

import pytest

from fp8_iree import Error
from fp8_iree.bench.cases import Case
from fp8_iree.bench.operands import Operands


@pytest.mark.parametrize("form", ["row-fast", "block"])
@pytest.mark.parametrize("fault", [0.5, float("nan")])
def test_one_wrong_element_is_found(form, fault):
    operands = Operands(Case((8, 160, 256), form, "erf"), device="cpu")
    result = operands.exact.to(operands.dtype)
    operands.check(result, "ours")
    operands.check_peer(result, "theirs")
    result[3, 150] += fault
    with pytest.raises(Error, match=r"ours is wrong .* 1 elements, first at \[3, 150\]"):
        operands.check(result, "ours")
    with pytest.raises(Error, match="theirs has a relative error"):
        operands.check_peer(result, "theirs")
