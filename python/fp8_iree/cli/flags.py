"""The flags that every compiling command takes, and the files that they name."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from compiler_plugin.flags import Flags
from fp8_iree import files
from fp8_iree.compiler.reading import Mlir, read_program
from fp8_iree.compiler.request import Request
from fp8_iree.errors import Error

STANDARD_OUTPUT = Path("-")
PREPARE = "only compile into the cache, to be timed on another machine (needs --target)"

_OPTIONS = (
    "accumulate",
    "batch_invariant",
    "config",
    "processors",
    "cpu",
    "repack",
    "tensor_memory",
    "passes",
)


def add_parser(subparsers: Any, name: str, summary: str, **more: str) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name, help=summary, description=description, **more
    )
    return parser


def add_command(
    subparsers: Any, name: str, summary: str, file: str = "MLIR text or bytecode, or an ONNX model"
) -> argparse.ArgumentParser:
    """Add a command that takes a program, a target, and the options of `fp8_iree.compile`."""
    parser = add_parser(subparsers, name, summary)
    add_program(parser, file)
    return parser


def add_program(parser: argparse.ArgumentParser, file: str) -> None:
    parser.add_argument("file", metavar="FILE", help=f"{file}; - for standard input")
    add_options(parser)
    outside = "for a .pt2 file: write its large weights to this .safetensors file, not the module"
    parser.add_argument("--save-parameters", type=Path, metavar="FILE", help=outside)
    group = parser.add_argument_group(
        "IREE's flags",
        "Any --iree-* or --mlir-* flag, as --NAME=VALUE, and @FILE for a file of them.",
    )
    add_dump(group)
    parser.set_defaults(iree_flags=Flags())


def add_dump(group: Any, prefix: str = "--") -> None:
    group.add_argument(
        f"{prefix}dump-to",
        dest="dump_to",
        metavar="DIR",
        help="write the IR after each stage, the LLVM IR and the PTX or AMD assembly there",
    )


def dump_flags(arguments: argparse.Namespace) -> list[str]:
    """IREE's flags that `--dump-to` stands for."""
    names = "dump-compilation-phases-to", "iree-hal-dump-executable-files-to"
    return [f"--{name}={arguments.dump_to}" for name in names if arguments.dump_to]


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compile options")
    group.add_argument(
        "--target", help="one of 'fp8-iree targets' (default: the local GPU, or else cpu)"
    )
    add_kernel_options(group)
    group.add_argument(
        "--cpu",
        metavar="LEVEL",
        help="for the cpu target: generic, or x86-64-v2, -v3 or -v4 (default: this machine's)",
    )


def add_kernel_options(group: Any, prefix: str = "--") -> None:
    """Add the options that IREE has no flags for, with `prefix` before each name."""

    def add(name: str, dest: str = "", **more: Any) -> None:
        group.add_argument(prefix + name, dest=dest or name.replace("-", "_"), **more)

    add(
        "accumulate",
        choices=("precise", "fast"),
        help="fast leaves sums in the tensor cores' short accumulator (default: precise)",
    )
    add(
        "batch-invariant",
        action="store_true",
        default=None,
        help="make a row's result independent of M",
    )
    add(
        "no-repack",
        "repack",
        action="store_false",
        default=None,
        help="never transpose or pad an operand in a pass of its own",
    )
    add(
        "no-tensor-memory",
        "tensor_memory",
        action="store_false",
        default=None,
        help="on B200 and B300, use the slower mma.sync kernels in place of tcgen05",
    )
    add("config", help="pin the GPU kernel, in the form that 'explain' prints")
    add(
        "processors",
        type=int,
        metavar="N",
        help="the GPU's SMs or CUs (default: the named or local card's, or else a typical card's)",
    )
    add("pass", "passes", action="append", metavar="MODULE:CLASS", help="add a pass of your own")


def source(arguments: argparse.Namespace) -> Mlir:
    return read_program(sys.stdin.buffer) if arguments.file == "-" else Path(arguments.file)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `fp8_iree.compile` that the command line gives."""
    given = {name: getattr(arguments, name, None) for name in (*_OPTIONS, "save_parameters")}
    if "iree_flags" in arguments:
        given["iree_flags"] = [*dump_flags(arguments), *arguments.iree_flags] or None
    return {name: value for name, value in given.items() if value is not None}


def request(arguments: argparse.Namespace) -> Request:
    return Request.of(source(arguments), arguments.target, None, options(arguments))


def refuse_to_overwrite_the_source(arguments: argparse.Namespace, *outputs: Path) -> None:
    source = Path(arguments.file)
    if source.is_file() and any(output.exists() and output.samefile(source) for output in outputs):
        raise Error(f"the output would overwrite the program {source}")


def write(output: Path, data: bytes) -> None:
    if output == STANDARD_OUTPUT:
        sys.stdout.buffer.write(data)
    else:
        files.write_output(output, data)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text)


def shape(text: str) -> tuple[int, int, int] | None:
    """Parse text of the form MxNxK into M, N and K. Any other text gives `None`."""
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None
