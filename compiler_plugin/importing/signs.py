"""The signs of a model's integer arguments and results, which MLIR's own integers do not have."""

from iree.compiler import ir

from compiler_plugin.importing import torch_values
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val

#: The attribute with an imported function's element types as its model declares them: arguments,
#: then results.
_DECLARED = "fp8.declared_elements"


def read(module: ir.Operation) -> dict[str, list[str]]:
    """For each public function, the element types of its arguments and results, with signs."""
    found = {}
    for function in ops.entry_points(module):
        type = function.attributes["function_type"].value
        names = list(map(_element, (*type.inputs, *type.results)))
        found[function.attributes["sym_name"].value] = names
    return found


def _element(type: ir.Type) -> str:
    if not isinstance(type, ir.RankedTensorType):
        return torch_values.element_in(type)
    name = str(type.element_type)  # StableHLO's signless integers are signed
    return f"s{name}" if name.startswith("i") and name not in ("i1", "index") else name


def record(module: ir.Operation, declared: dict[str, list[str]]) -> None:
    """Note on each function what `read` found before the import."""
    for function in ops.entry_points(module):
        type = function.attributes["function_type"].value
        elements = declared.get(function.attributes["sym_name"].value, [])
        if len(elements) == len(type.inputs) + len(type.results):
            function.attributes[_DECLARED] = ops.attribute(elements)


def elements_of(function: ir.Operation) -> list[str]:
    """The element types that a function's callers see: its arguments', then its results'."""
    type = function.attributes["function_type"].value
    own = [str(ops.element_of(value)) for value in (*type.inputs, *type.results)]
    declared = [name.value for name in ops.attributes_of(function).get(_DECLARED, ())] or own
    pairs = zip(own, declared, strict=True)
    return [signed if signed in (f"s{name}", f"u{name}") else name for name, signed in pairs]


def restore_unsigned_results(function: ir.Operation) -> None:
    """Bitcast a function's unsigned results back to unsigned types.

    Without this, a caller that uses IREE's runtime directly would read them as signed.
    """
    type = function.attributes["function_type"].value
    elements = elements_of(function)[len(type.inputs) :]
    for terminator in ops.walk(function, "func.return", "util.return"):
        with ops.before(terminator):
            for number, value in enumerate(terminator.operands):
                if elements[number].startswith("u"):
                    terminator.operands[number] = _bitcast(value, elements[number])
        results = [value.type for value in terminator.operands]
        function.attributes["function_type"] = ops.attribute(
            ir.FunctionType.get(type.inputs, results)
        )


def _bitcast(tensor: ir.Value, element: str) -> ir.Value:
    if not tensor.type.rank:  # IREE cannot bufferize a `tensor.bitcast` of it
        return tensors.bitcast(tensor, [], element)
    return Val(tensor).cast("tensor.bitcast", element).raw
