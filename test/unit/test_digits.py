"""Indices as digits: whatever a reshape or a division gives must be what numpy would compute."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler_plugin.matching import digits
from compiler_plugin.matching.digits import Axes, Loop
from compiler_plugin.spec.tensors import Dim

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3)
repeatable = settings(deadline=None, derandomize=True, database=None)


def spelled(entry, counters):
    total = 0
    for digit in entry:
        total = total * digit.extent + counters[digit.loop] // digit.step % digit.extent
    return total


def nest(shape):
    """The offset's digits, and each loop's counter at every offset."""
    loops = [Loop(size) for size in shape]
    counters = dict(zip(loops, np.indices(shape).reshape(len(shape), -1), strict=True))
    return digits.flatten(loop.digits for loop in loops), counters


@repeatable
@given(shapes, st.data())
def test_regrouping_is_a_reshape(shape, data):
    size = math.prod(shape)
    last = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    offset, counters = nest(shape)
    index = digits.regroup(offset, [size // last, last])
    assert index is not None or last not in (1, shape[-1], size)
    if index is not None:
        for entry, expected in zip(index, divmod(np.arange(size), last), strict=True):
            assert np.all(spelled(entry, counters) == expected)
        assert digits.flatten(index) == offset


@repeatable
@given(shapes, st.integers(1, 8))
def test_division_gives_the_block(shape, block):
    size = math.prod(shape)
    offset, counters = nest(shape)
    quotient = digits.divide(offset, block, -(-size // block))
    assert quotient is not None or len(offset) > 1
    if quotient is not None:
        assert np.all(spelled(quotient, counters) == np.arange(size) // block)


def test_an_unread_inner_loop_is_a_block():
    m, outer, inner = Loop(None), Loop(3), Loop(128)
    axes = Axes({"m": (m,), "k": (outer, inner)})
    assert axes.indexing((outer.digits, m.digits)) == (Dim("k", 128), Dim("m"))
    assert axes.indexing((m.digits, outer.digits, inner.digits)) == (Dim("m"), Dim("k"))
    assert axes.indexing((m.digits, inner.digits)) is None
    assert axes.indexing((outer.digits, m.digits, inner.digits)) is None
