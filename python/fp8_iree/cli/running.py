"""`fp8-iree run`: compiles or loads a program, calls it, and may check its results."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fp8_iree import api
from fp8_iree.check import examples
from fp8_iree.check.reference import Accumulation, Reference, compare
from fp8_iree.cli import flags, npy
from fp8_iree.compiler.reading import read_source
from fp8_iree.compiler.request import Request
from fp8_iree.errors import ArgumentError, Error
from fp8_iree.runtime import parameters
from fp8_iree.runtime.arrays import Array
from fp8_iree.runtime.program import Program
from fp8_iree.runtime.signature import Signature, ValueType


def register(subparsers: Any) -> None:
    parser = flags.add_command(
        subparsers, "run", "compile a program and run it", "MLIR, or a .vmfb from 'compile'"
    )
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="for each argument: a .npy file, which may hold FP8 and bf16 as their bits; a number, "
        "to fill it with; or random:SHAPE, such as random:8x512, or plain random "
        "(default: all random)",
    )
    parser.add_argument(
        "--check", action="store_true", help="compare with a float64 evaluation of the MLIR"
    )
    parser.add_argument(
        "--function", help="the one to call (default: the only public one, or else main)"
    )
    parser.add_argument(
        "--parameters",
        type=_archive,
        action="append",
        metavar="[SCOPE=]FILE",
        help="a .irpa, .safetensors or .gguf file of the weights that the program names",
    )
    parser.add_argument(
        "--device",
        help="cpu, cuda[:N], hip[:N], or sim, which simulates the GPU that --target names "
        "(default: the target's)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        action="append",
        metavar="OUT.npy",
        help="save a result instead of printing it; one for each result; - for standard output",
    )
    parser.add_argument(
        "--seed", type=flags.natural, default=0, metavar="N", help="of random inputs (default: 0)"
    )
    parser.add_argument(
        "--dynamic-size",
        type=flags.natural,
        default=100,
        metavar="N",
        help="the size of each ? in an input that is not given a shape (default: 100)",
    )
    parser.set_defaults(handler=_run)


def _archive(text: str) -> parameters.Source:
    scope, is_scoped, path = text.partition("=")
    return {scope: path} if is_scoped and not Path(text).exists() else text


def _run(arguments: argparse.Namespace) -> int:
    outputs = arguments.output or []
    flags.refuse_to_overwrite_the_source(arguments, *outputs)
    files = [path.resolve() for path in outputs if path != flags.STANDARD_OUTPUT]
    if twice := [file for file in files if files.count(file) > 1 and not file.is_char_device()]:
        raise ArgumentError(f"two results would be saved as {twice[0]}")
    program, reference = _open(arguments)
    program.warn_of_slow_paths()
    signature = program.signature()
    if outputs and len(outputs) != len(signature.results):
        raise ArgumentError(f"-o must be given once for each result of {signature}")
    inputs = _inputs(arguments, signature)
    returned = program(*inputs)
    results = list(map(np.asarray, returned if isinstance(returned, tuple) else [returned]))

    log = sys.stderr if flags.STANDARD_OUTPUT in outputs else sys.stdout
    for number, (result, type) in enumerate(zip(results, signature.results, strict=True)):
        actual = type if type.shape is None else ValueType(type.element, result.shape)
        print(f"result {number}: {actual} on {program.target}", file=log)
        if outputs:
            is_alone = outputs.count(outputs[number]) == 1
            flags.write(outputs[number], npy.to_bytes(result, state_type=is_alone))
        else:
            shown = result if result.dtype.kind in "biu" else result.astype(np.float64)
            print(np.array2string(shown, precision=5, threshold=64, max_line_width=100))
    if reference is None:
        return 0

    rounding = Accumulation.of(program.target, arguments.accumulate or "precise", arguments.device)
    comparisons = list(map(compare, results, reference(signature.name, inputs, rounding)))
    for number, comparison in enumerate(comparisons):
        print(
            f"check: result {number} {comparison.summary}",
            file=log if comparison.passed else sys.stderr,
        )
    return int(not all(comparison.passed for comparison in comparisons))


def _open(arguments: argparse.Namespace) -> tuple[Program, Reference | None]:
    """Compile or load the program, with its reference for `--check`.

    The file is read only once, since it may be a pipe.
    """
    where = arguments.device, arguments.function, arguments.parameters or arguments.save_parameters
    options = flags.options(arguments)
    read = read_source(flags.source(arguments), options.pop("save_parameters", None))
    source, name = read.data, read.name
    if name.endswith(".vmfb") or source.startswith(api.VMFB_MAGIC):
        if arguments.check or arguments.target or options:
            raise Error("--check and the compile options need the MLIR, not a .vmfb")
        return api.load_vmfb(source, name, *where), None
    request = Request.for_source(read, arguments.target, arguments.device, options)
    program = api.compile_request(request, *where)
    if not arguments.check:
        return program, None
    target = request.options.target.name
    rounds = any(attention.get("kernels") for attention in program.signature().attentions)
    return program, Reference(source, name, program._weights, target, rounds)


def _inputs(arguments: argparse.Namespace, signature: Signature) -> list[Array]:
    if not (given := arguments.inputs):
        return examples.arguments(signature, arguments.dynamic_size, arguments.seed)
    signature.check_count(len(given))
    rng = np.random.default_rng(arguments.seed)

    def make(text: str, type: ValueType) -> Array:
        try:
            return _input(text, type, examples.shape_of(type, arguments.dynamic_size), rng)
        except (ValueError, OverflowError) as error:
            raise ArgumentError(f"cannot make {type} from '{text}': {error}") from None

    return list(map(make, given, signature.arguments))


def _input(text: str, type: ValueType, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if text == "random":
        return examples.random(type, shape, rng)
    if text.startswith("random:"):
        if not re.fullmatch(r"random:\d+(x\d+)*", text):
            raise ValueError("a shape is written as in random:8x512")
        return examples.random(type, tuple(map(int, re.findall(r"\d+", text))), rng)
    try:
        number = int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return npy.read(Path(text), type.dtype)
    if not type.holds(number):
        raise ValueError("the number does not fit")
    return np.full(shape, np.asarray(number).astype(type.dtype))
