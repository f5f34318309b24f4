"""`export`: makes the module self-contained, with entry points that fill the caller's storage."""

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.abi import INTO_SUFFIX, REFLECTION_KEY
from compiler_plugin.errors import CompileError
from compiler_plugin.flags import Flags
from compiler_plugin.importing.entry_points import WANTS_ASYNC
from compiler_plugin.ir import ops, tensors
from compiler_plugin.passes.base import Pass
from compiler_plugin.targets import Target, iree_attributes
from compiler_plugin.targets.devices import Devices

#: The flags with which IREE would take `$into` for one of the program's own functions.
_WRAPPING_ALL = ("iree-flow-export-benchmark-funcs", "iree-tflite-bindings-support")
_NEVER_INLINE = "#util.inline.never"
#: An entry point that calls more layers shares its body with its copy, to halve IREE's work.
_MOST_COPIED_CALLS = 8


@dataclass(frozen=True)
class Export(Pass):
    """Name the devices in the module, and add the entry points `$into` and `$async`."""

    name = "export"
    target: Target
    iree_flags: Flags
    single_dispatch: bool

    def run(self, module: ir.Operation) -> None:
        self._name_devices(module)
        is_alone = self.single_dispatch or any(map(self.iree_flags.is_on, _WRAPPING_ALL))
        for function in ops.entry_points(module):
            if self.iree_flags.is_on("iree-flow-export-benchmark-funcs"):
                _take_labelled_types(function)
            if len(ops.walk(function, "util.call")) > _MOST_COPIED_CALLS:
                with ops.before(function):
                    _outline_body(function)
            with ir.InsertionPoint.after(function), function.location:
                if _can_fill_storage(function) and not is_alone:
                    _add_storage_arguments(function.clone().operation)
                if WANTS_ASYNC in function.attributes:
                    _add_fences(function.clone().operation)
        for function in ops.entry_points(module):
            if function.attributes["sym_name"].value[:1].isdigit():
                with ops.before(function):
                    _outline_body(function)

    def _name_devices(self, module: ir.Operation) -> None:
        """Name the devices, and give our kernels the default one's executable target."""
        devices = Devices.of(module, self.iree_flags, self.target)
        if (named := getattr(devices.target, "name", "another chip")) != self.target.name:
            raise CompileError(
                f"the target is {self.target.name}, but IREE's flags or the program name {named}"
            )
        devices.assign_to(module)
        plain = iree_attributes.executable_target(self.target)
        for variant in ops.walk_symbols(module, "hal.executable.variant"):
            if variant.attributes["target"] == plain:
                variant.attributes["target"] = ir.Attribute.parse(devices.executables[0])


def _can_fill_storage(function: ir.Operation) -> bool:
    """Whether a function gives only tensors, and does not already say where they go."""
    attributes = ops.attributes_of(function)
    results, given = attributes["function_type"].value.results, str(attributes.get("arg_attrs"))
    is_placed = "iree.abi.output" in given or "iree.abi.stub" in attributes
    return not is_placed and set(map(type, results)) == {ir.RankedTensorType}


def _take_labelled_types(function: ir.Operation) -> None:
    """Make FP8 arguments FP8 again, where IREE would make dummy bytes and then refuse them."""
    block, type = ops.body(function), function.attributes["function_type"].value
    for argument, table in zip(
        block.arguments, ops.attributes_of(function).get("arg_attrs", ()), strict=False
    ):
        if "iree.abi.encoding" in table and ops.element_name(argument) == "i8":
            uses = ops.uses(argument)
            argument.set_type(table["iree.abi.encoding"].value)
            with ir.InsertionPoint.at_block_begin(block), function.location:
                ops.redirect(uses, tensors.bitcast(argument, tensors.shape_of(argument), "i8"))
    retyped = ir.FunctionType.get(list(block.arguments.types), type.results)
    function.attributes["function_type"] = ops.attribute(retyped)


def _add_fences(function: ir.Operation) -> None:
    """Make a copy of `f` into `f$async`, which IREE gives a fence to wait for and one to signal."""
    table = ops.attributes_of(function).get("iree.reflection", ())
    changes = {
        "sym_name": function.attributes["sym_name"].value + "$async",
        "iree.abi.model": "coarse-fences",
        "iree.reflection": {
            entry.name: entry.attr for entry in table if entry.name != REFLECTION_KEY
        },
    }
    for name, value in changes.items():
        function.attributes[name] = ops.attribute(value)


def _outline_body(function: ir.Operation) -> None:
    """Move a function's body into a private one, whose name does not start with a digit.

    Entry points can then share it. And IREE names its kernels after their function, while no name
    in PTX may start with a digit.
    """
    name, type = (function.attributes[key].value for key in ("sym_name", "function_type"))
    dialect, callee = function.name.removesuffix(".func"), f"_{name}$body"
    if callee in ir.SymbolTable(function.parent):
        return
    marks = {"noinline": ir.UnitAttr.get(), "inlining_policy": ir.Attribute.parse(_NEVER_INLINE)}
    body = ops.create(
        function.name,
        regions=1,
        sym_name=callee,
        function_type=type,
        sym_visibility="private",
        **marks,
    )
    for block in list(function.regions[0]):
        block.append_to(body.regions[0])
    with ops.inside(function.regions[0], *type.inputs) as arguments:
        symbol = ir.FlatSymbolRefAttr.get(callee)
        call = ops.create(f"{dialect}.call", arguments, type.results, callee=symbol)
        ops.create(f"{dialect}.return", list(call.results))


def _add_storage_arguments(function: ir.Operation) -> None:
    type, buffer = function.attributes["function_type"].value, ops.type_named("!hal.buffer")
    count = len(type.results)
    storage = [ops.body(function).add_argument(buffer, function.location) for _ in range(count)]
    attributes = ops.attributes_of(function)
    changes = {
        "sym_name": attributes["sym_name"].value + INTO_SUFFIX,
        "function_type": ir.FunctionType.get([*type.inputs, *[buffer] * count], type.results),
        "arg_attrs": [*attributes.get("arg_attrs", [{}] * len(type.inputs)), *[{}] * count],
        "iree.reflection": {},
    }
    for name, value in changes.items():
        function.attributes[name] = ops.attribute(value)
    for block in function.regions[0]:
        terminator = ops.children(block)[-1]
        if terminator.name in ("func.return", "util.return"):
            for number, buffer in enumerate(storage):
                _place(terminator, number, buffer)


def _place(user: ir.Operation, number: int, storage: ir.Value) -> None:
    """Have the op that computes an operand of `user` write it into `storage`."""
    value = user.operands[number]
    source = ops.producer(value, "scf.if", "flow.tensor.reshape")
    if source is not None and len([u for u in ops.users(value) if u.name != "tensor.dim"]) == 1:
        # Outside the branches, IREE would allocate the result and then copy it.
        if source.name == "scf.if":
            for region in source.regions:
                _place(ops.children(region.blocks[0])[-1], value.result_number, storage)
        else:
            _place(source, 0, storage)
        return
    with ops.before(user):
        lists = [[value], tensors.dynamic_sizes(tensors.shape_of(value)), [storage], []]
        operands = [operand for values in lists for operand in values]
        alias = ops.create(
            "hal.tensor.alias", operands, [value.type], operandSegmentSizes=ops.segments(*lists)
        )
    user.operands[number] = alias.result
