"""Structured control flow as `with` blocks.

A loop can carry any nest of tuples and dataclasses: the `Val`s inside become its arguments, and
everything else is taken to be constant.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from typing import Any, Generic, TypeVar, overload

from iree.compiler import ir

from compiler_plugin.ir import ops
from compiler_plugin.ir.values import Int, Val, apply, as_val, constant

T = TypeVar("T")


def _map_leaves(tree: Any, function: Callable[[Val], Val]) -> Any:
    if isinstance(tree, Val):
        return function(tree)
    if isinstance(tree, tuple):
        mapped = tuple(_map_leaves(item, function) for item in tree)
        return tree if all(new is old for new, old in zip(mapped, tree, strict=True)) else mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        new = {name: _map_leaves(value, function) for name, value in fields.items()}
        changed = {name: value for name, value in new.items() if value is not fields[name]}
        return dataclasses.replace(tree, **changed) if changed else tree
    return tree


def _flatten(tree: Any) -> list[ir.Value]:
    leaves = []

    def collect(leaf: Val) -> Val:
        leaves.append(leaf.raw)
        return leaf

    _map_leaves(tree, collect)
    return leaves


def _unflatten(model: T, values: list[ir.Value]) -> T:
    remaining = iter(values)
    rebuilt: T = _map_leaves(model, lambda _: Val(next(remaining)))
    return rebuilt


@dataclasses.dataclass
class Loop(Generic[T]):
    """A loop that is being built.

    Assign to `carry` in the body; after the loop it holds the final value.
    """

    index: Val
    carry: T


@overload
def loop(start: Int, stop: Int, step: Int = 1) -> AbstractContextManager[Loop[None]]: ...
@overload
def loop(start: Int, stop: Int, step: Int = 1, *, carry: T) -> AbstractContextManager[Loop[T]]: ...
@contextmanager
def loop(start: Int, stop: Int, step: Int = 1, *, carry: Any = None) -> Iterator[Loop[Any]]:
    """`for index in range(start, stop, step)`, in 32 bits."""
    bounds = [as_val(bound).raw for bound in (start, stop, step)]
    initial = _flatten(carry)
    types = [value.type for value in initial]
    op = ops.create("scf.for", bounds + initial, types, regions=1)
    with ops.inside(op.regions[0], bounds[0].type, *types) as (index, *arguments):
        state = Loop(Val(index), _unflatten(carry, arguments))
        yield state
        ops.create("scf.yield", _flatten(state.carry))
    state.carry = _unflatten(carry, list(op.results))


def keep_rolled() -> None:
    """Forbid LLVM to unroll the `loop` whose body is being built."""
    annotation = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    ir.InsertionPoint.current.block.owner.attributes["loop_annotation"] = annotation


@contextmanager
def loop_while(condition: Callable[[T], Val], *, carry: T) -> Iterator[Loop[T]]:
    """`while condition(carry)`. The loop's `index` is the condition."""
    initial = _flatten(carry)
    types = [value.type for value in initial]
    op = ops.create("scf.while", initial, types, regions=2)
    with ops.inside(op.regions[0], *types) as arguments:
        holds = condition(_unflatten(carry, arguments))
        ops.create("scf.condition", [holds.raw, *arguments])
    with ops.inside(op.regions[1], *types) as arguments:
        state = Loop(holds, _unflatten(carry, arguments))
        yield state
        ops.create("scf.yield", _flatten(state.carry))
    state.carry = _unflatten(carry, list(op.results))


def spin_until(condition: Callable[[], Val]) -> None:
    with loop_while(lambda _: condition() ^ 1, carry=()):
        pass


@contextmanager
def when(condition: Val | None) -> Iterator[None]:
    """Run the block if `condition` holds. `None` stands for a condition that always does."""
    if condition is None:
        yield
        return
    op = ops.create("scf.if", [condition.raw], regions=2)
    with ops.inside(op.regions[0]):
        yield
        ops.create("scf.yield")


def branch(condition: Val, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`if_true() if condition else if_false()`."""
    # The result types are known only once an arm is built, so the arms start in a draft.
    draft = ops.create("scf.if", [condition.raw], regions=2)
    for region, arm in zip(draft.regions, (if_true, if_false), strict=True):
        with ops.inside(region):
            result = arm()
            ops.create("scf.yield", _flatten(result))
    op = ops.create(
        "scf.if", [condition.raw], [value.type for value in _flatten(result)], regions=2
    )
    for source, target in zip(draft.regions, op.regions, strict=True):
        source.blocks[0].append_to(target)
    rebuilt = _unflatten(result, list(op.results))
    draft.erase()
    return rebuilt


def unlikely(condition: Val) -> Val:
    """`condition`, marked so that the code that it guards is laid out away from the usual path."""
    return apply("llvm.intr.expect", condition, constant(0, "i1"))


def rarely(condition: Val | bool | None, if_true: Callable[[], T], otherwise: T) -> T:
    """`if_true() if condition else otherwise`, for an `unlikely` condition. `None` is false."""
    if not isinstance(condition, Val):
        return if_true() if condition else otherwise
    return branch(unlikely(condition), if_true, lambda: otherwise)


def check(condition: Val | bool, op: ir.Operation, message: str) -> None:
    """Fail at `op` unless `condition` holds: now if that is known, or else at run time."""
    if isinstance(condition, Val):
        where = ops.describe_location(op.location) or op.name
        ops.create("cf.assert", [condition.raw], msg=f"{where}: {message}")
    elif not condition:
        raise ops.error_at(op, message)


def all_of(*conditions: Val | None) -> Val | None:
    """The conjunction, with `None` as true."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


def any_of(*conditions: Val | None) -> Val | None:
    """The disjunction, with `None` as false."""
    present = [condition for condition in conditions if condition is not None]
    return reduce(Val.__or__, present) if present else None
