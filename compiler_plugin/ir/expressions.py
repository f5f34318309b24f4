"""Scalar expressions, held outside the IR to be rearranged and then built anywhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from iree.compiler import ir

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Val

T = TypeVar("T")


@dataclass(frozen=True)
class Expr:
    type: ir.Type

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()


@dataclass(frozen=True)
class Accumulator(Expr):
    """A matmul's sum over K. `number` says which matmul of a gated pair."""

    number: int = 0


@dataclass(frozen=True)
class Load(Expr):
    """An element of a tensor, or a scalar. `index` has an entry for each dimension of `source`."""

    source: ir.Value
    index: tuple[Any, ...]


@dataclass(frozen=True)
class Position(Expr):
    """The current index along `where`, which is of the same kind as an entry of `Load.index`."""

    where: Any


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """An op of the arith or math dialect. Compared by identity, since expressions share parts."""

    name: str
    arguments: tuple[Expr, ...] = ()
    attributes: Mapping[str, ir.Attribute] = field(default_factory=dict)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    @staticmethod
    def accepts(op: ir.Operation) -> bool:
        types = [value.type for value in (*op.operands, *op.results)]
        scalar = not any(isinstance(type, ir.ShapedType) for type in types)
        return scalar and len(op.results) == 1 and op.name.startswith(("arith.", "math."))

    @staticmethod
    def of(op: ir.Operation, arguments: Iterable[Expr]) -> Apply:
        return Apply(op.result.type, op.name, tuple(arguments), ops.attributes_of(op))

    def build(self, arguments: Sequence[Val], lanes: int | None = None) -> Val:
        """Emit the op on scalars, or on vectors of `lanes` elements."""
        type, attributes = self.type, dict(self.attributes)
        if lanes is not None:
            type = ir.VectorType.get([lanes], type)
            if self.name == "arith.constant":
                attributes["value"] = ir.DenseElementsAttr.get_splat(type, attributes["value"])
        return Val(
            ops.create(
                self.name, [argument.raw for argument in arguments], [type], **attributes
            ).result
        )


def is_op(expr: Expr, *names: str) -> bool:
    return isinstance(expr, Apply) and expr.name in names


def literal(value: float, type: ir.Type) -> Apply:
    kind = ir.FloatAttr if isinstance(type, ir.FloatType) else ir.IntegerAttr
    return Apply(type, "arith.constant", attributes={"value": kind.get(type, value)})


def literal_value(expr: Expr) -> float | None:
    """The value of a constant, looking through exact casts."""
    while is_op(expr, "arith.extf", "arith.sitofp"):
        (expr,) = expr.operands
    if isinstance(expr, Apply) and expr.name == "arith.constant":
        return float(expr.attributes["value"].value)
    return None


def binary(name: str, left: Expr, right: Expr) -> Apply:
    return Apply(left.type, name, (left, right))


def compare(predicate: int, left: Expr, right: Expr) -> Apply:
    """Compare floats or integers, by one of `arith`'s predicates."""
    name = "arith.cmpf" if isinstance(left.type, ir.FloatType) else "arith.cmpi"
    attributes = {"predicate": ops.attribute(int(predicate))}
    return Apply(ops.type_named("i1"), name, (left, right), attributes)


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Apply:
    return Apply(if_true.type, "arith.select", (condition, if_true, if_false))


def resize(expr: Expr, element: str) -> Expr:
    """Extend or truncate a float to another float type, if it is not of that type already."""
    type = ops.type_named(element)
    if expr.type == type:
        return expr
    if expr.type.width == type.width:
        expr = resize(expr, "f32")
    return Apply(type, "arith.extf" if expr.type.width < type.width else "arith.truncf", (expr,))


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct node under `roots`, each after its operands."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in nodes(roots) if isinstance(node, Load)]


def fold(roots: Sequence[Expr], visit: Callable[[Expr, list[T]], T]) -> list[T]:
    """Compute `visit(node, values of its operands)` bottom up, once a node."""
    values: dict[Expr, T] = {}
    for node in nodes(roots):
        values[node] = visit(node, [values[operand] for operand in node.operands])
    return [values[root] for root in roots]


def with_operands(node: Expr, operands: Sequence[Expr]) -> Expr:
    """A copy of `node` with these operands, or `node` itself if they are its own."""
    if isinstance(node, Apply) and tuple(operands) != node.arguments:
        return Apply(node.type, node.name, tuple(operands), node.attributes)
    return node


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild bottom up, passing every node through `change`."""
    return fold(roots, lambda node, operands: change(with_operands(node, operands)))


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Rebuild with other expressions in place of these nodes."""
    return fold(roots, lambda node, new: replacements.get(node) or with_operands(node, new))


def build(roots: Sequence[Expr], leaf: Callable[[Expr], Val]) -> list[Val]:
    """Emit the expressions, taking the value of each leaf from `leaf`."""

    def visit(node: Expr, operands: list[Val]) -> Val:
        return node.build(operands) if isinstance(node, Apply) else leaf(node)

    return fold(roots, visit)
