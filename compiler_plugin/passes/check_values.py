"""`check-values`: an index out of range, or a zero divisor, stops the call with an error.

A kernel cannot stop a call, and IREE drops the assertions in one. So the op itself gets a harmless
value in place of the bad one, and a small op beside it evaluates the assertions. The host reads
their verdict once, before the function returns or stores anything.
"""

from collections import defaultdict
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.ir import accesses, assertions, integers, ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Int, Val, as_val
from compiler_plugin.matching.tracing import Generic
from compiler_plugin.passes.base import Pass

_SIGNED_DIVISIONS = ("arith.divsi", "arith.remsi", "arith.floordivsi", "arith.ceildivsi")
_DIVISIONS = (*_SIGNED_DIVISIONS, "arith.divui", "arith.remui", "arith.ceildivui")
_SLICES = ("tensor.extract_slice", "tensor.insert_slice")
_STORES = ("util.global.store", "ml_program.global_store", "func.call", "util.call")


@dataclass(frozen=True)
class CheckValues(Pass):
    """Guard the indices and the integer divisors that depend on a call's data."""

    name = "check-values"

    def run(self, module: ir.Operation) -> None:
        guards = {
            **dict.fromkeys(("tensor.extract", "tensor.insert"), _guard_element),
            **dict.fromkeys((accesses.SCATTER, accesses.GATHER), _guard_scatter),
            **dict.fromkeys(_SLICES, _guard_slice),
            **dict.fromkeys(_DIVISIONS, _guard_division),
        }
        for op in ops.walk_host(module, *guards):
            if op.parent.name.partition(".")[0] != "fp8":
                with ops.before(op):
                    guards[op.name](op)
        asserting = defaultdict(list)
        for op in ops.walk_host(module, "linalg.generic"):
            if Generic.of(op) and ops.walk(op, "cf.assert"):
                asserting[_deadline(op)].append(op)
        for deadline, generics in asserting.items():
            verdict, messages = assertions.hoist(generics)
            if deadline.name == "util.return" and ops.SHARED_LAYER in deadline.parent.attributes:
                for call in _also_return(verdict, deadline):
                    assertions.report(call.results[-1], messages, _deadline(call))
            else:
                assertions.report(verdict, messages, deadline)
        if asserting:
            ops.run_upstream(module, "canonicalize")


def _enclosing_generic(op: ir.Operation) -> ir.Operation | None:
    while (op := op.parent) is not None and op.name != "linalg.generic":
        pass
    return op


def _deadline(generic: ir.Operation) -> ir.Operation:
    """The first op after `generic` that could let its results outlive the call."""
    block = ops.children(generic.block)
    later = block[block.index(generic) + 1 :]
    stores = (
        op for op in later if ops.SHARED_LAYER not in op.attributes and ops.walk(op, *_STORES)
    )
    return next(stores, later[-1])


def _also_return(verdict: ir.Value, terminator: ir.Operation) -> list[ir.Operation]:
    """Return a verdict from a layer, so that the host does not wait after each. Give its calls."""
    function = terminator.parent
    with ops.before(terminator):
        types = [v.type for v in ops.copy(terminator, [*terminator.operands, verdict]).operands]
    terminator.erase()
    inputs = function.attributes["function_type"].value.inputs
    function.attributes["function_type"] = ops.attribute(ir.FunctionType.get(inputs, types))
    calls = []
    for old in ops.walk(function.parent, "util.call"):
        if old.attributes["callee"].value == function.attributes["sym_name"].value:
            with ops.before(old):
                calls.append(ops.create(old.name, old.operands, types, **ops.attributes_of(old)))
            ops.replace(old, list(calls[-1].results)[:-1])
    return calls


def _guard_element(access: ir.Operation) -> None:
    """Clamp the indices of a `tensor.extract` or `tensor.insert`, and assert their range."""
    for number, size in list(accesses.unproven_indices(access)):
        index, generic = Val(access.operands[number]), _enclosing_generic(access)
        access.operands[number] = accesses.clamped(index, size).raw
        if generic is None:
            check(index < size, access, accesses.OUT_OF_RANGE)
            continue
        with ops.before(ops.children(access.block)[-1]):
            fits = index < size
            for condition in _conditions_that_discard(access.result):
                fits |= condition
            check(fits, access, accesses.OUT_OF_RANGE)
        tensor = access.operands[0]
        if access.name == "tensor.extract" and not tensors.static_shape(tensor)[number - 1]:
            with ops.before(generic):
                _check_not_empty(tensors.size_of(tensor, number - 1), generic.operands[-1], access)


def _check_not_empty(size: Int, result: ir.Value, user: ir.Operation) -> None:
    """Check on the host that a dimension is not empty, as no index into it would be harmless."""
    count = as_val(tensors.product(tensors.shape_of(result)), "index")
    check((as_val(size, "index") > 0) | count.equals(0), user, accesses.OUT_OF_RANGE)


def _conditions_that_discard(value: ir.Value) -> list[Val]:
    """The conditions under which a select discards `value`, as after a masked gather.

    A read whose value is discarded may have any index.
    """
    conditions, block = [], value.owner.operation.block
    while len(users := ops.users(value)) == 1 and len(users[0].results) == 1:
        (user,) = users
        if user.block != block or user.name == "tensor.extract":
            break
        if user.name == "arith.select" and value != user.operands[0]:
            conditions.append(Val(user.operands[0]) ^ int(value == user.operands[1]))
        value = user.result
    return conditions


def _guard_scatter(op: ir.Operation) -> None:
    """Clamp the indices of a scatter or a gather, and assert the range of those not masked."""
    indices, limits = op.operands[1], accesses.scatter_limits(op)
    mask = op.operands[2] if len(op.operands) == 4 else None
    for limit in limits:
        if isinstance(limit, Val) or limit <= 0:
            _check_not_empty(limit, indices, op)

    def compute(elements: list[Val]) -> list[Val]:
        def bound(index: Val, limit: Val) -> Val:
            fits = index < limit
            check(fits if mask is None else fits | elements[1].equals(0), op, accesses.OUT_OF_RANGE)
            return accesses.clamped(index, limit)

        return [accesses.scatter_index(elements[0], op, limits, bound)]

    whole = ir.AffineMap.get_identity(indices.type.rank)
    inputs = [(indices, whole)]
    if mask is not None:
        batch = list(whole.results)[: mask.type.rank]
        inputs.append((mask, ir.AffineMap.get(whole.n_dims, 0, batch)))
    empty = tensors.empty(tensors.shape_of(indices), indices.type.element_type)
    (op.operands[1],) = tensors.generic(inputs, [(empty, whole)], compute)
    if op.name == accesses.SCATTER:
        # Updates that are a slice of the destination would be read after IREE overwrites them.
        op.operands[0] = tensors.unfused(op.operands[0])


def _guard_slice(op: ir.Operation) -> None:
    *_, (whole,), offsets, sizes, strides = ops.operand_groups(op)
    if not any(map(integers.depends_on_data, (*offsets, *sizes, *strides))):
        return

    def mixed(name: str, dynamic: list[ir.Value]) -> list[Val]:
        remaining, marker = iter(dynamic), ir.ShapedType.get_dynamic_size()
        static = op.attributes[f"static_{name}"]
        return [Val(next(remaining)) if n == marker else as_val(n, "index") for n in static]

    spans = mixed("offsets", offsets), mixed("sizes", sizes), mixed("strides", strides)
    for limit, start, size, stride in zip(tensors.shape_of(whole), *spans, strict=True):
        fits = (start < limit) & (size <= limit) & (start + (size - 1) * stride < limit)
        check(fits | size.equals(0), op, "a slice is out of range")


def _guard_division(op: ir.Operation) -> None:
    """Guard a division. A CPU traps on a zero divisor, and on the least integer divided by -1."""
    left, right = map(Val, op.operands)
    if not integers.depends_on_data(right.raw):
        return
    check(compare("ne", right, 0), op, "an integer is divided by zero")
    traps = right.equals(0)
    if op.name in _SIGNED_DIVISIONS:
        traps |= right.equals(-1) & left.equals(1 << getattr(left.type, "width", 64) - 1)
    op.operands[1] = traps.select(1, right).raw
