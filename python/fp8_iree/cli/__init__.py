"""`fp8-iree`: compile and run FP8 matmuls that are written in MLIR."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from compiler_plugin.flags import Flags
from fp8_iree.cli import compiling, flags, plugin, reporting, running
from fp8_iree.errors import from_compiler

_NEGATIVE_FLOAT = r"(?i)-([\d.]+e[+-]?\d+|\d+\.|inf|infinity|nan)"
_PROGRAM = "fp8-iree"
#: The module and the summary of each command whose code is imported only when it is run.
_LATE_COMMANDS = {
    "bench": (
        "fp8_iree_bench.command",
        "time our kernels beside the vendor's, and check every result",
    ),
    "selftest": (
        "fp8_iree.cli.selftest",
        "check every family of kernels on this machine's GPU, and print a report",
    ),
    "tune": (
        "fp8_iree.cli.tuning",
        "time each matmul's legal kernels, and store the winner for later compiles",
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A flag that is added later would make an abbreviation ambiguous.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {message} (see '{self.prog} --help')\n")


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        description="Compile and run FP8 matmuls that are written in MLIR.",
        epilog=f"example: {_PROGRAM} run samples/mlir/linear_gelu.mlir --check",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    running.register(subparsers)
    compiling.register(subparsers)
    plugin.register(subparsers)
    for name, (module, summary) in _LATE_COMMANDS.items():
        subparser = flags.add_parser(subparsers, name, summary)
        if name == command:
            import_module(module).add_arguments(subparser)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(argv[0] if argv else None)
    with from_compiler():
        iree_flags, words = Flags.among(argv)
    # argparse takes -1e-3 and -inf for flags, unless they have a space. `float` ignores that.
    words = [f" {word}" if re.fullmatch(_NEGATIVE_FLOAT, word) else word for word in words]
    arguments, rest = parser.parse_known_args(words)
    if "iree_flags" in arguments:
        arguments.iree_flags = iree_flags
    else:
        rest += iree_flags
    # Before Python 3.12, argparse leaves over the inputs that come after a flag.
    rest = [word for word in rest if word != "--"]
    if "inputs" in arguments and not any(word.startswith("--") for word in rest):
        arguments.inputs += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        arguments = _parse(argv)
        return int(arguments.handler(arguments))

    return reporting.run(_PROGRAM, command)
