"""The commands that plug into stock `iree-compile`: flags, and the hook that those flags name."""

import argparse
import hashlib
import re
import sys
from pathlib import Path
from typing import Any

from compiler_plugin.options import Options
from compiler_plugin.targets import Gpu
from fp8_iree import files
from fp8_iree.cli import flags
from fp8_iree.compiler import cache
from fp8_iree.compiler.request import resolve_options
from fp8_iree.errors import Error, from_compiler


def register(subparsers: Any) -> None:
    summary = "print the flags with which stock iree-compile uses these kernels"
    example = "example: iree-compile X.mlir $(fp8-iree flags --target h100) -o X.vmfb"
    parser = flags.add_parser(subparsers, "flags", summary, epilog=example)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="keep them in this file, for 'iree-compile @OUT' (default: a file in the cache)",
    )
    flags.add_options(parser)
    parser.set_defaults(handler=_flags)

    parser = subparsers.add_parser(
        "hook", description="What iree-compile pipes executables through"
    )
    flags.add_options(parser)
    parser.set_defaults(handler=_hook)


def _options(arguments: argparse.Namespace) -> Options:
    return resolve_options(arguments.target, None, flags.options(arguments))


def _flags(arguments: argparse.Namespace) -> int:
    """Write the flags to a response file, since a shell would split those that have spaces."""
    target = _options(arguments).target
    # What depends on this machine is settled now, so that the hook agrees with the device flag.
    settled = (
        {"processors": target.processors} if isinstance(target, Gpu) else {"cpu": target.model}
    )
    command = [sys.executable, "-P", "-m", "fp8_iree", "hook"]
    options = {"target": target.name} | flags.options(arguments) | settled
    options.pop("repack", None)  # the hook cannot add a dispatch, so it never repacks
    for name, value in options.items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    with from_compiler():
        from compiler_plugin.hook.flags import iree_flags

        quoted = (re.sub(r'["\\]', r"\\\g<0>", flag) for flag in iree_flags(target, command))
    text = "".join(f'"{flag}"\n' for flag in quoted).encode()
    if arguments.output:
        flags.write(arguments.output, text)
        return 0

    path = cache.directory().absolute() / "flags" / hashlib.sha256(text).hexdigest()[:24]
    if re.search(r"\s", str(path)):
        raise Error(f"a shell would split the path {path}; use -o, or move it with FP8_IREE_CACHE")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_output(path, text)
    print(f"@{path}")
    return 0


def _hook(arguments: argparse.Namespace) -> int:
    options, source = _options(arguments), sys.stdin.buffer.read()

    def build() -> bytes:
        with from_compiler():
            from compiler_plugin.hook.preprocess import preprocess

            return preprocess(source, options).encode()

    sys.stdout.buffer.write(cache.fetch(("hook", options), source, build))
    return 0
