"""Reads sums, products and powers of one expression as a polynomial in it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from compiler_plugin.ir.expressions import Expr, fold, is_op, literal_value

#: A polynomial, as the coefficient of each power.
Terms = dict[int, float]

_HIGHEST_POWER = 3


def read(expr: Expr) -> tuple[Expr, Terms]:
    """Read a polynomial of degree 3 at most, as its variable and its terms.

    Any other expression is its own variable.
    """
    (polynomial,) = fold([expr], _combine)
    return polynomial


def _combine(node: Expr, operands: list[tuple[Expr, Terms]]) -> tuple[Expr, Terms]:
    if (value := literal_value(node)) is not None:
        return node, {0: value}
    variables = {variable for variable, terms in operands if any(terms)}
    if len(variables) == 1:
        terms = _apply(node, [terms for _, terms in operands])
        if terms and max(terms) <= _HIGHEST_POWER:
            return variables.pop(), terms
    return node, {1: 1.0}


def _apply(node: Expr, operands: list[Terms]) -> Terms | None:
    if is_op(node, "arith.addf"):
        return _collected(term for terms in operands for term in terms.items())
    if is_op(node, "arith.mulf"):
        return _product(*operands)
    if is_op(node, "math.powf", "math.fpowi") and operands[1] == {0: 3}:
        return _product(operands[0], _product(operands[0], operands[0]))
    return None


def _product(left: Terms, right: Terms) -> Terms:
    return _collected((i + j, a * b) for (i, a), (j, b) in product(left.items(), right.items()))


def _collected(terms: Iterable[tuple[int, float]]) -> Terms:
    sums: Terms = defaultdict(float)
    for power, coefficient in terms:
        sums[power] += coefficient
    return sums
