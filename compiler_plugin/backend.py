"""Runs stock `iree-compile`, which takes the lowered module to a .vmfb."""

import re
import signal
import subprocess

from iree.compiler.tools import binaries

from compiler_plugin.errors import CompileError

FOR_THE_CPU = (
    # Reusable command buffers save a CPU nothing, and take up to half of a compile.
    "--iree-hal-indirect-command-buffers=false",
    # `lower-to-linalg` applies scales in f64.
    "--iree-input-demote-f64-to-f32=false",
    # IREE's evaluator takes subnormals for zero. Constants are computed as the module loads.
    "--iree-opt-const-eval=false",
)
#: The flags that give one GPU thread all the terms of a reduction's element. By default IREE
#: distributes them over the lanes, and fails if they gather, read their own index or form a
#: recurrence.
SERIAL_REDUCTIONS = ("--iree-codegen-llvmgpu-use-reduction-vector-distribution=false",)


def iree_compile(module: bytes, *flags: str) -> bytes:
    """Run `iree-compile` in a process of its own, so that a crash in LLVM is only an error here."""
    command = [
        binaries.find_tool("iree-compile"),
        "-",
        "--mlir-print-op-on-diagnostic=false",
        *flags,
    ]
    finished = subprocess.run(command, input=module, capture_output=True, check=False)
    if finished.returncode == 0:
        return finished.stdout
    output = finished.stderr.decode(errors="replace")
    # An ONNX node's location is a name, and not a place in a file.
    if found := re.search(
        r'^.*?: error: loc\([a-z(\[]*"([^"]* node [^"]*)".*?\): (.*)', output, re.M
    ):
        raise CompileError(f"IREE cannot compile this: {found[2]}", found[1])
    if found := re.search(r"^(?:(.*:\d+:\d+)|.*?): error: (.*)", output, re.MULTILINE):
        raise CompileError(f"IREE cannot compile this: {found[2]}", found[1])
    if finished.returncode < 0:
        raise CompileError(f"iree-compile crashed: {signal.strsignal(-finished.returncode)}")
    detail = next((line for line in output.splitlines() if line.strip()), "it gave no message")
    raise CompileError(f"iree-compile failed with status {finished.returncode}: {detail}")
