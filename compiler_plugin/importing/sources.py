"""A file's bytes as a module: MLIR text, MLIR bytecode or an ONNX model."""

import subprocess

from iree.compiler import ir
from iree.compiler.tools import binaries

from compiler_plugin.errors import CompileError
from compiler_plugin.importing import limits, onnx_files

_BYTECODE_MAGIC = b"ML\xefR"

#: The torch dialect's verifier refuses calls that PyTorch exports, such as those with no swizzles.
#: They are printed in the generic form, and parse in a dialect that nothing knows.
_VERIFIED, _UNVERIFIED = b'"torch.aten._scaled_mm', b'"model.aten._scaled_mm'


def parse(source: bytes) -> ir.Module:
    if onnx_files.is_onnx(source):
        return onnx_files.to_module(source)
    try:
        module = _parse_mlir(source)
    except RuntimeError:  # the bindings cannot decode a diagnostic that quotes such a name
        raise CompileError(limits.NOT_UTF_8) from None
    limits.check_names(module.operation)
    return module


def _parse_mlir(source: bytes) -> ir.Module:
    if source.startswith(_BYTECODE_MAGIC):
        try:
            return ir.Module.parse(source)
        except ir.MLIRError as error:
            if "'torch.aten._scaled_mm" not in str(error):
                raise
        source = _unverified_text(source)
    limits.check_text(source)
    if not source.isascii():  # such as a byte-order mark, or Latin-1 in a location
        source = source.decode("utf-8-sig", errors="replace").encode()
    return ir.Module.parse(source.replace(_VERIFIED, _UNVERIFIED))


def _unverified_text(bytecode: bytes) -> bytes:
    """The bindings cannot parse without verifying, and an op in bytecode cannot be renamed."""
    command = [
        binaries.find_tool("iree-opt"),
        "--mlir-very-unsafe-disable-verifier-on-parsing",
        "--verify-each=false",
        "--mlir-print-op-generic",
        "--mlir-print-debuginfo",
    ]
    finished = subprocess.run(command, input=bytecode, capture_output=True, check=False)
    if finished.returncode:
        detail = finished.stderr.decode(errors="replace").partition("\n")[0]
        raise CompileError(f"cannot read the bytecode: {detail}")
    return finished.stdout
