"""What is refused at once, since MLIR or IREE would crash, hang or give no useful reason."""

import graphlib
import re

import numpy as np
from iree.compiler import ir

from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops

#: The parser recurses for each bracket, and overflows its stack after some thousands.
MOST_NESTING = 256

NOT_UTF_8 = "the program has a name that is not UTF-8, and may be damaged"

_FOREIGN = {
    b"PK\x03\x04": "an archive, such as a compiled .vmfb or a PyTorch checkpoint",
    b"\x93NUMPY": "a numpy array",
    b"\xff\xfe": "UTF-16 text; save it as UTF-8",
    b"\xfe\xff": "UTF-16 text; save it as UTF-8",
}
_STRING = rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
#: In the generic form. Unless it names a symbol, it may hold any bytes.
_STRING_ATTRIBUTE = re.compile(rb"(?<!sym_name) = " + _STRING + rb"(?!\()")
_NOT_BRACKETS = re.compile(_STRING + rb"|//[^\n]*|->|[<>]=")
_ESCAPE = re.compile(rb"\\\\|\\([0-9A-F]{2})")
_OPENING, _CLOSING = b"([{<", b")]}>"
_ALL_ELSE = bytes(set(range(256)) - {*_OPENING, *_CLOSING})


def check_text(source: bytes) -> None:
    kinds = (kind for magic, kind in _FOREIGN.items() if source.startswith(magic))
    if kind := next(kinds, "binary data" if b"\0" in source[:1024] else None):
        raise CompileError(f"the program is neither MLIR nor ONNX, but {kind}")
    brackets = np.frombuffer(_NOT_BRACKETS.sub(b"", source).translate(None, _ALL_ELSE), np.uint8)
    if np.where(np.isin(brackets, list(_OPENING)), 1, -1).cumsum().max(initial=0) > MOST_NESTING:
        raise CompileError(f"the program's brackets nest more than {MOST_NESTING} deep")


def check_names(module: ir.Operation) -> None:
    printed = module.get_asm(
        binary=True,
        large_elements_limit=0,
        large_resource_limit=0,
        enable_debug_info=True,
        print_generic_op_form=True,
    )
    check_printed(_STRING_ATTRIBUTE.sub(b"", printed))


def check_printed(printed: bytes) -> None:
    """The bindings abort on reading a name that is not UTF-8, but can print it with escapes."""
    try:
        _ESCAPE.sub(lambda found: bytes.fromhex((found[1] or b"").decode()), printed).decode()
    except UnicodeDecodeError:
        raise CompileError(NOT_UTF_8) from None


def check_calls(module: ir.Operation) -> None:
    """IREE never finishes compiling a recursive function."""
    functions = {
        op.attributes["sym_name"].value: op
        for op in ops.children(ops.body(module))
        if op.name in ops.FUNCTIONS
    }
    callees = {
        name: [call.attributes["callee"].value for call in ops.walk(op, "func.call", "util.call")]
        for name, op in functions.items()
    }
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        message = f"IREE cannot compile recursion, and {' calls '.join(cycle)}"
        raise ops.error_at(functions[cycle[0]], message) from None
