"""What is refused before MLIR's parser sees it, since that would crash or give no useful reason."""

import re

import numpy as np

from compiler_plugin.errors import CompileError

#: The parser recurses for each bracket, and overflows its stack after some thousands.
MOST_NESTING = 256

_FOREIGN = {
    b"PK\x03\x04": "an archive, such as a compiled .vmfb or a PyTorch checkpoint",
    b"\x93NUMPY": "a numpy array",
    b"\xff\xfe": "UTF-16 text; save it as UTF-8",
    b"\xfe\xff": "UTF-16 text; save it as UTF-8",
}
_NOT_BRACKETS = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//[^\n]*|->|[<>]=')
_OPENING, _CLOSING = b"([{<", b")]}>"
_ALL_ELSE = bytes(set(range(256)) - {*_OPENING, *_CLOSING})


def check_text(source: bytes) -> None:
    kinds = (kind for magic, kind in _FOREIGN.items() if source.startswith(magic))
    if kind := next(kinds, "binary data" if b"\0" in source[:1024] else None):
        raise CompileError(f"the program is neither MLIR nor ONNX, but {kind}")
    brackets = np.frombuffer(_NOT_BRACKETS.sub(b"", source).translate(None, _ALL_ELSE), np.uint8)
    if np.where(np.isin(brackets, list(_OPENING)), 1, -1).cumsum().max(initial=0) > MOST_NESTING:
        raise CompileError(f"the program's brackets nest more than {MOST_NESTING} deep")
