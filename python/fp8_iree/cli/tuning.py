"""`fp8-iree tune`: times each matmul's candidate kernels, and stores the fastest."""

import argparse
from itertools import groupby
from pathlib import Path

from compiler_plugin.layers import SCALE_FORMS, Cast, Layer, Matmul
from fp8_iree.cli import flags
from fp8_iree.compiler.layers import layer_source
from fp8_iree.compiler.request import Request
from fp8_iree.errors import Error
from fp8_iree.measure import tables, timing
from fp8_iree.measure.compiling import compile_all
from fp8_iree.measure.tuner import Tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_program(parser, "MLIR with static sizes, or MxNxK")
    scales = "the scales of an MxNxK problem (default: row)"
    parser.add_argument("--scales", choices=SCALE_FORMS, default="row", help=scales)
    parser.add_argument("--function", help="the function to time (default: main, or the only one)")
    limit = "time the N best-predicted kernels of each matmul, or all with 0 (default: 24)"
    parser.add_argument("--limit", type=flags.natural, default=24, metavar="N", help=limit)
    parser.add_argument("--list", action="store_true", help="only list the kernels; needs no GPU")
    parser.add_argument("--prepare", action="store_true", help=flags.PREPARE)
    parser.add_argument("--no-store", action="store_true", help="do not keep the winners")
    parser.add_argument("-o", "--output", type=Path, help="also write the table, as .csv or .json")
    parser.set_defaults(handler=_tune)


def _tune(arguments: argparse.Namespace) -> int:
    tables.check_suffix(arguments.output)
    if arguments.config:
        raise Error("--config pins a kernel, which leaves nothing to tune")
    shape = flags.shape(arguments.file)
    steps = Matmul.of(arguments.scales), Cast("bf16")
    source = layer_source(Layer.of(shape, *steps)) if shape else flags.source(arguments)
    if not (arguments.list or arguments.prepare):
        timing.torch_on_gpu()
    request = Request.of(source, arguments.target, None, flags.options(arguments))
    tuner = Tuner(request, arguments.function, arguments.limit or None)
    rows = tuner.candidates()
    if not arguments.list:
        compile_all(tuner.program, rows)
        if arguments.prepare:
            return 0
        rows = tuner.run()

    for problem, table in groupby(rows, lambda row: row["problem"]):
        shown = [{name: value for name, value in row.items() if name != "problem"} for row in table]
        print(f"{problem}\n{tables.render(shown)}\n")
    if arguments.output:
        tables.write(arguments.output, rows)
    if not (arguments.list or arguments.no_store):
        print("\n".join(tuner.store_winners(rows)))
    return 0
