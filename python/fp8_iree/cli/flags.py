"""The flags that every compiling command takes, and the files that they name."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from fp8_iree import files
from fp8_iree.compiler.request import Mlir, Request, read_program
from fp8_iree.errors import Error

STANDARD_OUTPUT = Path("-")
PREPARE = "only compile into the cache, to be timed on another machine (needs --target)"

_OPTIONS = ("accumulate", "batch_invariant", "config", "processors", "cpu", "repack")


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


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compile options")
    group.add_argument(
        "--target", help="one of 'fp8-iree targets' (default: the local GPU, or else cpu)"
    )
    group.add_argument(
        "--accumulate",
        choices=("precise", "fast"),
        help="fast leaves sums in the tensor cores' short accumulator (default: precise)",
    )
    group.add_argument(
        "--batch-invariant",
        action="store_true",
        default=None,
        help="make a row's result independent of M",
    )
    group.add_argument(
        "--no-repack",
        dest="repack",
        action="store_false",
        default=None,
        help="never transpose or pad an operand in a pass of its own",
    )
    group.add_argument("--config", help="pin the GPU kernel, in the form that 'explain' prints")
    group.add_argument(
        "--processors",
        type=int,
        metavar="N",
        help="the GPU's SMs or CUs (default: the local card's, or else a typical card's)",
    )
    group.add_argument(
        "--cpu",
        metavar="LEVEL",
        help="for the cpu target: generic, or x86-64-v2, -v3 or -v4 (default: this machine's)",
    )


def source(arguments: argparse.Namespace) -> Mlir:
    return read_program(sys.stdin.buffer) if arguments.file == "-" else Path(arguments.file)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}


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
