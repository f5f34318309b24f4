"""`fp8-iree-compile`: takes the command line of `iree-compile`, and runs our passes first."""

import argparse
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from compiler_plugin.flags import Flags
from compiler_plugin.mapped import Data
from compiler_plugin.options import Options
from fp8_iree import progress
from fp8_iree.cli import flags as own_flags
from fp8_iree.cli import reporting
from fp8_iree.compiler import reading, request
from fp8_iree.errors import from_compiler
from fp8_iree.runtime.signature import Signature

with from_compiler():
    from compiler_plugin import backend, driver
    from compiler_plugin.targets.devices import known_to_iree

_PROGRAM = "fp8-iree-compile"
#: The flags with which `iree-compile` only prints something about itself.
_ASKING = ("help*", "h", "version", "*-list-*")
_SEPARATOR = re.compile(rb"^// -----\r?$", re.MULTILINE)


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        with from_compiler():
            try:
                return _run(sys.argv[1:] if argv is None else argv)
            except backend.IreeError as error:
                if not error.output:
                    raise
                print(error.output, end="", file=sys.stderr)
                return 1

    return reporting.run(_PROGRAM, command)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        usage="%(prog)s FILE [iree-compile's flags] [--fp8-* flags]",
        description="iree-compile with the kernels of fp8_iree. --compile-to, --compile-from and "
        "--mlir-print-ir-* also take the stages that 'fp8-opt --help' lists.",
        add_help=False,
        allow_abbrev=False,
    )
    group = parser.add_argument_group("flags that iree-compile lacks")
    own_flags.add_kernel_options(group, "--fp8-")
    own_flags.add_dump(group, "--fp8-")
    return parser


def _run(words: Sequence[str]) -> int:
    given, files = Flags.parse(words, _takes_value)
    arguments = _parser().parse_args(list(given.only("fp8-*")))
    theirs = (flag for flag in given.without("fp8-*") if flag != "--compile-mode=std")
    flags = Flags((*own_flags.dump_flags(arguments), *theirs))
    if flags.only("help", "h"):
        print(_parser().format_help(), flush=True)
    if len(files) != 1 or flags.only(*_ASKING) or _is_past_our_passes(flags):
        return _run_stock(flags, files)

    arguments.file, output = files[0], Path(flags.value("o") or "-")
    own_flags.refuse_to_overwrite_the_source(arguments, output)
    source = reading.read_source(own_flags.source(arguments)).data
    name = "<stdin>" if arguments.file == "-" else arguments.file
    parts = _SEPARATOR.split(source) if flags.is_on("split-input-file") else [source]
    target = driver.named_target(parts[0], name, flags)
    if target is None:
        if re.search(rb"f[468]E\d", source) and flags.only("iree-hal-target-*"):
            warnings.warn("there are no kernels for this target; IREE compiles alone", stacklevel=1)
        return _run_stock(flags, files, source if arguments.file == "-" else None)

    # Stock IREE demotes f64 unless it is told not to.
    flags = Flags(("--iree-input-demote-f64-to-f32", *flags.without("o", "split-input-file")))
    options = request.options_for(target, **own_flags.options(arguments))
    results, blank_lines = [], b""
    for part in parts:
        with progress.clock("compiling"):
            results.append(_compile(blank_lines + part, name, replace(options, iree_flags=flags)))
        blank_lines += b"\n" * part.count(b"\n")
    own_flags.write(output, b"".join(results))
    return 0


def _takes_value(flag: str) -> bool:
    if flag.startswith("fp8-"):
        return flag not in ("fp8-batch-invariant", "fp8-no-repack", "fp8-no-tensor-memory")
    return flag == "o" or flag in _flags_with_values()


@cache
def _flags_with_values() -> set[str]:
    listing = subprocess.check_output([backend.executable(), "--help-list-hidden"], text=True)
    return set(re.findall(r"^ +--?([\w.-]+)[= ]<", listing, re.MULTILINE))


def _is_past_our_passes(flags: Flags) -> bool:
    """Whether the input is something other than a program that still has work for us."""
    is_late = flags.value("compile-from") in backend.PHASES[backend.PHASES.index("hal") - 1 :]
    return is_late or flags.value("compile-mode") in ("vm", "hal-executable")


def _run_stock(flags: Flags, files: list[str], source: bytes | None = None) -> int:
    command = [backend.executable(), *known_to_iree(flags), *files]
    status = subprocess.run(command, input=source).returncode
    return status if status >= 0 else 128 - status


def _compile(source: bytes, name: str, options: Options) -> Data:
    """Compile the whole program. If our passes or IREE then fail, go by dispatches instead."""
    records: dict[str, str] = {}
    try:
        output = driver.compile(source, name, options, on_records=records.update)
    except Exception as error:
        if options.config or options.passes:
            raise
        try:
            output = driver.compile(source, name, replace(options, single_dispatch=True))
        except Exception:
            raise error from None
        message = f"compiled one dispatch at a time, as the hook does, because of this: {error}"
        warnings.warn(message, stacklevel=1)
        return output
    for function, text in records.items():
        Signature.parse(function, text).warn_of_slow_paths()
    return output
