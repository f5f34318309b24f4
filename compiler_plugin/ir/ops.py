"""Creates, finds and erases operations, and makes the small types and attributes that they need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from compiler_plugin.errors import CompileError

FUNCTIONS = ("func.func", "util.func")
#: The attribute of a function that stands for several equal layers of a model, and of its calls.
SHARED_LAYER = "fp8.shared_layer"
#: An op, and the number of one of its operands.
Use = tuple[ir.OpView, int]


def type_named(name: str) -> ir.Type:
    return ir.Type.parse(name)


def element_of(type: ir.Type) -> ir.Type:
    return type.element_type if isinstance(type, ir.ShapedType) else type


def element_name(value: ir.Value) -> str:
    return str(element_of(value.type))


def with_element(type: ir.Type, element: ir.Type) -> ir.Type:
    """`type`'s shape, if it has one, around another element type."""
    if isinstance(type, ir.VectorType):
        return ir.VectorType.get(type.shape, element)
    if isinstance(type, ir.RankedTensorType):
        return ir.RankedTensorType.get(type.shape, element)
    return element


def integer_attribute(value: int, type: str = "i64") -> ir.Attribute:
    return ir.IntegerAttr.get(type_named(type), value)


def attribute(value: Any) -> ir.Attribute:
    """A Python value as the attribute of the obvious kind."""
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return integer_attribute(value)
        case str():
            return ir.StringAttr.get(value)
        case ir.Type():
            return ir.TypeAttr.get(value)
        case ir.AffineMap():
            return ir.AffineMapAttr.get(value)
        case dict():
            return ir.DictAttr.get({key: attribute(item) for key, item in value.items()})
        case _:
            return ir.ArrayAttr.get([attribute(item) for item in value])


def attributes_of(op: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: op.attributes[name] for name in op.attributes}


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    /,
    regions: int = 0,
    **attributes: Any,
) -> ir.Operation:
    """Insert an operation at the current insertion point."""
    converted = {key: attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(name, list(results), list(operands), converted, regions=regions)


def segments(*lists: Sequence[ir.Value]) -> ir.Attribute:
    """The `operandSegmentSizes` of an op with these lists of operands."""
    return ir.DenseI32ArrayAttr.get([len(operands) for operands in lists])


def operand_groups(op: ir.Operation) -> list[list[ir.Value]]:
    """The operands, split by the op's `operandSegmentSizes`."""
    remaining = iter(op.operands)
    return [list(islice(remaining, size)) for size in op.attributes["operandSegmentSizes"]]


def copy(op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Operation:
    """Insert an op like `op`, which has no regions, with other operands."""
    return create(op.name, operands, op.results.types, **attributes_of(op))


def inline(block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Insert a copy of straight-line code, and give what it returns."""
    copies = dict(zip(block.arguments, arguments, strict=True))
    *inner, terminator = children(block)
    for op in inner:
        results = copy(op, [copies[operand] for operand in op.operands]).results
        copies.update(zip(op.results, results, strict=True))
    return [copies[operand] for operand in terminator.operands]


@contextmanager
def before(op: ir.Operation) -> Iterator[None]:
    """Build in front of `op`, at its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def inside(region: ir.Region, *types: ir.Type) -> Iterator[list[ir.Value]]:
    """Build in a new block of `region`, and yield its arguments."""
    block = region.blocks.append(*types, arg_locs=[ir.Location.current] * len(types))
    with ir.InsertionPoint(block):
        yield list(block.arguments)


def body(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def children(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def walk(root: ir.Operation, *names: str, skip: Sequence[str] = ()) -> list[ir.Operation]:
    """`root` and the operations in it, in program order; only those called `names`, if given.

    The walk does not enter the operations that `skip` names.
    """
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.SKIP if skip and op.name in skip else ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def walk_host(module: ir.Operation, *names: str) -> list[ir.Operation]:
    """Like `walk`, but leave out the kernels, which are inside `hal.executable` ops."""
    return walk(module, *names, skip=("hal.executable",))


def walk_symbols(root: ir.Operation, *names: str) -> list[ir.Operation]:
    """Like `walk`, but leave out the bodies of functions, which hold nearly all of a module."""
    return walk(root, *names, skip=(*FUNCTIONS, "llvm.func"))


def entry_points(module: ir.Operation) -> list[ir.Operation]:
    def is_public(op: ir.Operation) -> bool:
        visibility = attributes_of(op).get("sym_visibility")
        return visibility is None or visibility.value == "public"

    return [op for op in children(body(module)) if op.name in FUNCTIONS and is_public(op)]


def producer(value: ir.Value, *names: str) -> ir.Operation | None:
    """The operation that defines `value`, provided that it is called one of `names`, if given."""
    if isinstance(value.owner, ir.Block):
        return None
    op = value.owner.operation
    return op if not names or op.name in names else None


def users(value: ir.Value) -> list[ir.Operation]:
    return [use.owner.operation for use in value.uses]


def uses(value: ir.Value) -> list[Use]:
    """The current uses of `value`.

    Taken beforehand, they let `redirect` spare ops that are built from `value` later.
    """
    return [(use.owner, use.operand_number) for use in value.uses]


def redirect(uses: Sequence[Use], value: ir.Value) -> None:
    for user, number in uses:
        user.operands[number] = value


def replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def run_upstream(module: ir.Operation, *passes: str) -> None:
    """Run passes that are built into the IREE compiler."""
    PassManager.parse(f"builtin.module({','.join(passes)})").run(module)


def describe_location(location: ir.Location) -> str | None:
    """`file:line:column`, for the first file position inside `location`."""
    if isinstance(location, ir.FileLineColLoc):
        return f"{location.filename}:{location.start_line}:{location.start_col}"
    if isinstance(location, ir.NameLoc):
        return describe_location(location.child_loc) or str(location.name_str)
    if isinstance(location, ir.CallSiteLoc):
        return describe_location(location.callee)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(describe_location, location.locations)), None)
    return None


def error_at(op: ir.Operation, message: str) -> CompileError:
    return CompileError(message, describe_location(op.location))
