"""`fp8.verbatim`: code that has to reach IREE exactly as it is.

    %y = fp8.verbatim %a, %b {source = "module { func.func @fp8.main(%a, %b) ... }"}

The code is held as text, where neither our passes nor upstream's can rewrite it.
"""

from iree.compiler import ir

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val

NAME = "fp8.verbatim"
_MAIN = "fp8.main"
#: The ops that IREE folds into the op that reads their result, besides those that only cast.
_FOLDED = (
    *("tensor.empty", "linalg.fill", "tensor.pad", "tensor.expand_shape", "tensor.collapse_shape"),
    *("tensor.bitcast", "flow.tensor.bitcast", "iree_tensor_ext.bitcast", "linalg.transpose"),
    *("arith.extf", "arith.extsi", "arith.extui", "arith.bitcast"),
)


def extract(root: ir.Operation) -> tuple[ir.Module, list[ir.Value]]:
    """Copy an op into a module of its own, with the producers that IREE would fold into it.

    The values that the module's function takes are given too.
    """
    copied: list[ir.Operation] = []
    inputs: dict[ir.Value, None] = {}

    def gather(op: ir.Operation) -> None:
        for value in _values_from_outside(op):
            producer = ops.producer(value)
            if producer is None or not _is_folded(producer):
                inputs[value] = None
            elif producer not in copied:
                gather(producer)
        copied.append(op)

    gather(root)
    module = ir.Module.create(root.location)
    type = ir.FunctionType.get([value.type for value in inputs], list(root.results.types))
    with ir.InsertionPoint(module.body), root.location:
        for executable in executables_of(root):
            executable.clone()
        function = ops.create("func.func", regions=1, sym_name=_MAIN, function_type=type)
        with ops.inside(function.regions[0], *type.inputs) as arguments:
            copies = _copy(copied, dict(zip(inputs, arguments, strict=True)))
            ops.create("func.return", [copies[result] for result in root.results])
    return module, list(inputs)


def replace(root: ir.Operation, module: ir.Module, inputs: list[ir.Value]) -> ir.Operation:
    """Put an `fp8.verbatim` of what `extract` gave in the place of `root`."""
    source = module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
    with ops.before(root):
        op = ops.create(NAME, inputs, root.results.types, source=source)
    ops.replace(root, op.results)
    return op


def restore(op: ir.Operation, module: ir.Operation) -> None:
    """Put the code back. Where its operands and results have become bytes, it gets bitcasts."""
    held = ir.Module.parse(op.attributes["source"].value)
    *executables, function = ops.children(held.body)
    for executable in executables:
        if executable.attributes["sym_name"].value not in ir.SymbolTable(module):
            executable.clone(ip=ir.InsertionPoint.at_block_begin(ops.body(module)))
    *inner, terminator = ops.children(ops.body(function))
    with ops.before(op):
        pairs = zip(ops.body(function).arguments, op.operands, strict=True)
        copies = _copy(inner, {wanted: _as(given, wanted.type) for wanted, given in pairs})
        results = zip(terminator.operands, op.results.types, strict=True)
        ops.replace(op, [_as(copies[value], type) for value, type in results])


def executables_of(op: ir.Operation) -> list[ir.Operation]:
    """The executables that a `flow.dispatch` may launch."""
    module = op
    while module.name != "builtin.module":
        module = module.parent
    names = {symbol.value[0] for symbol in ops.attributes_of(op).get("entry_points", ())}
    return [ir.SymbolTable(module)[name].operation for name in sorted(names)]


def _is_folded(op: ir.Operation) -> bool:
    if op.name == "arith.constant":
        is_tensor = isinstance(op.result.type, ir.ShapedType)
        return not is_tensor or getattr(op.attributes["value"], "is_splat", False)
    if op.name == "linalg.generic":
        is_cast = all(inner.name in (*_FOLDED, "linalg.yield") for inner in ops.walk(op)[1:])
        return is_cast and "reduction" not in str(op.attributes["iterator_types"])
    return op.name in _FOLDED


def _values_from_outside(op: ir.Operation) -> list[ir.Value]:
    inner = ops.walk(op)
    blocks = [block for nested in inner for region in nested.regions for block in region]
    own = {value for nested in inner for value in nested.results}
    own.update(argument for block in blocks for argument in block.arguments)
    return [value for nested in inner for value in nested.operands if value not in own]


def _copy(code: list[ir.Operation], copies: dict[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """Insert copies of ops that read the `copies` of their operands, and add their results."""
    for op in code:
        copy = op.clone().operation
        for inner in ops.walk(copy):
            for number, operand in enumerate(inner.operands):
                inner.operands[number] = copies.get(operand, operand)
        copies.update(zip(op.results, copy.results, strict=True))
    return copies


def _as(value: ir.Value, type: ir.Type) -> ir.Value:
    if value.type == type:
        return value
    if isinstance(type, ir.RankedTensorType):
        return tensors.bitcast(value, tensors.shape_of(value), str(type.element_type))
    return Val(value).bitcast(str(type)).raw
