"""Makes the names of IREE parameters survive printing.

IREE prints a parameter's scope and key without escapes, in text and in bytecode, and unescapes them
when it parses them again. So inside the pipeline, an attribute holds its names already escaped.
"""

import re
from contextlib import suppress
from itertools import product

from iree.compiler import ir

from compiler_plugin.ir import ops

_START = re.compile(r'#\w+\.parameter\.named<"')
_NEEDS_ESCAPE = re.compile(r'[\\"\x00-\x1f]')


def escape_all(module: ir.Operation) -> None:
    """Escape the names in every parameter attribute of a module that has just been parsed."""
    for op, name in product(ops.walk(module), ("initial_value", "value")):
        # The bindings have a subclass for each built-in attribute, which may be huge to print.
        if name in op.attributes and type(op.attributes[name]) is ir.Attribute:
            op.attributes[name] = _escaped(op.attributes[name])


def _escaped(attribute: ir.Attribute) -> ir.Attribute:
    """Escape one attribute's names.

    A name may itself hold the quotes that delimit it, so each reading of the text is tried.
    """
    text = str(attribute)
    if not (start := _START.match(text)):
        return attribute
    for end in re.finditer('"(?=[,>])', text):
        inside, rest = text[start.end() : end.start()], text[end.start() :]
        separators = re.finditer('(?="::")', inside)
        scoped = [[inside[: at.start()], inside[at.start() + 4 :]] for at in separators]
        for names in (*scoped, [inside]):
            once = list(map(_escape, names))
            with suppress(ir.MLIRError):
                if _parse(start[0], once, rest) == attribute:
                    return _parse(start[0], list(map(_escape, once)), rest)
    return attribute


def _escape(name: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"\\{ord(found[0]):02X}", name)


def _parse(start: str, names: list[str], rest: str) -> ir.Attribute:
    return ir.Attribute.parse(start + '"::"'.join(names) + rest)
