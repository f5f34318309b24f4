"""The commands that time kernels: bench and tune."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from compiler_plugin.layers import SCALE_FORMS
from fp8_iree import progress
from fp8_iree.bench import (
    cases,
    format_sections,
    gpu_sections,
    grouped_sections,
    host_sections,
    memory,
    quantising_sections,
    sparse_sections,
    tables,
    timing,
    torch_sections,
    weight_sections,
)
from fp8_iree.bench.cases import Case, Shape
from fp8_iree.bench.gpu_sections import Compilable, Section, Speed
from fp8_iree.bench.tables import Row
from fp8_iree.bench.tuner import Tuner
from fp8_iree.cli import flags
from fp8_iree.errors import Error
from fp8_iree.layers import layer_source
from fp8_iree.request import Request

T = TypeVar("T")

_FIXED_SECTIONS: dict[str, Callable[[str | None], Section]] = {
    "accuracy": gpu_sections.Accuracy,
    "epilogue": gpu_sections.Epilogue,
    "dynamic": gpu_sections.DynamicRows,
    "overhead": gpu_sections.Overhead,
    "layouts": format_sections.Layouts,
    "mx": format_sections.Mx,
    "int8": format_sections.Integers,
    "weights": weight_sections.NarrowWeights,
    "batched": grouped_sections.Batches,
    "grouped": grouped_sections.Groups,
    "sparse": sparse_sections.SparseWeights,
    "quantise": quantising_sections.Quantising,
    "quantise-fused": quantising_sections.QuantisingEpilogue,
    "torch-call": torch_sections.HostTime,
    "torch-layer": torch_sections.LayerHostTime,
    "torch-mlp": torch_sections.Mlp,
    "memory": memory.Memory,
}
_HOST_SECTIONS = {
    "compile": host_sections.compile_times,
    "cpu": host_sections.cpu_times,
}
_SECTIONS = ("speed", *_FIXED_SECTIONS, *_HOST_SECTIONS)
_PREPARE = "only compile into the cache, to be timed on another machine (needs --target)"


def register(subparsers: Any) -> None:
    summary = "time our kernels beside the vendor's, and check every result"
    parser = flags.add_parser(subparsers, "bench", summary)
    sections = f"any of {', '.join(_SECTIONS)} (default: speed); the last three need no GPU"
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=sections)
    shapes = f"for speed: MxNxK, or {', '.join(cases.SHAPE_SETS)} (default: suite)"
    parser.add_argument("--shapes", nargs="+", type=_shapes, metavar="SHAPE", help=shapes)
    forms = f"for speed: any of {', '.join(cases.FORMS)}, block-rows (default: all but the last)"
    choices = (*cases.FORMS, "block-rows")
    parser.add_argument("--forms", nargs="+", choices=choices, metavar="FORM", help=forms)
    parser.add_argument("--target", help="default: the local GPU")
    parser.add_argument("--prepare", action="store_true", help=_PREPARE)
    parser.add_argument("-o", "--output", type=Path, help="also write the rows, as .csv or .json")
    parser.set_defaults(handler=_bench)

    summary = "time each matmul's legal kernels, and store the winner for later compiles"
    parser = flags.add_command(subparsers, "tune", summary, "MLIR with static sizes, or MxNxK")
    scales = "the scales of an MxNxK problem (default: row)"
    parser.add_argument("--scales", choices=SCALE_FORMS, default="row", help=scales)
    parser.add_argument("--function", help="the function to time (default: main, or the only one)")
    limit = "time the N best-predicted kernels of each matmul, or all with 0 (default: 24)"
    parser.add_argument("--limit", type=flags.natural, default=24, metavar="N", help=limit)
    parser.add_argument("--list", action="store_true", help="only list the kernels; needs no GPU")
    parser.add_argument("--prepare", action="store_true", help=_PREPARE)
    parser.add_argument("--no-store", action="store_true", help="do not keep the winners")
    parser.add_argument("-o", "--output", type=Path, help="also write the table, as .csv or .json")
    parser.set_defaults(handler=_tune)


def _shape(text: str) -> Shape | None:
    found = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def _shapes(text: str) -> Sequence[Shape]:
    if shape := _shape(text):
        return [shape]
    if text not in cases.SHAPE_SETS:
        raise argparse.ArgumentTypeError(f"'{text}' is neither MxNxK nor the name of a set")
    return cases.SHAPE_SETS[text]


def _compile_all(compile: Callable[[T], None], items: Sequence[T]) -> None:
    """Fill the cache on all cores."""
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), get_context("spawn")) as pool:
        jobs = [pool.submit(compile, each) for each in items]
        try:
            for job in progress.bar(jobs, "compiling"):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _compile_case(target: str | None, case: Compilable) -> None:
    case.compile(target)


def _compile_candidate(tuner: Tuner, row: Row) -> None:
    tuner.program(row)


def _bench(arguments: argparse.Namespace) -> int:
    names, target = arguments.sections or ["speed"], arguments.target
    if unknown := [name for name in names if name not in _SECTIONS]:
        raise Error(f"unknown section '{unknown[0]}'; the sections are {', '.join(_SECTIONS)}")
    if arguments.prepare and not target:
        raise Error("--prepare needs --target")
    tables.check_suffix(arguments.output)
    shapes = [shape for each in arguments.shapes or [cases.SHAPE_SETS["suite"]] for shape in each]
    makers: dict[str, Callable[[str | None], Section]] = {
        "speed": partial(Speed, shapes=shapes, forms=arguments.forms or cases.FORMS),
        **_FIXED_SECTIONS,
    }
    sections = {name: makers[name](target) for name in names if name in makers}
    if not arguments.prepare and any(each.needs_torch_on_gpu for each in sections.values()):
        torch = timing.torch_on_gpu()
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    needed = [case for each in sections.values() for trial in each.trials() for case in trial]
    _compile_all(partial(_compile_case, target), list(dict.fromkeys(needed)))
    if arguments.prepare:
        return 0

    written: list[Row] = []
    for name in names:
        if section := sections.get(name):
            rows = [section.measure(*trial) for trial in progress.bar(section.trials(), name)]
            shown = [rows, list(section.summary(rows))]
        else:
            shown = [rows := list(_HOST_SECTIONS[name](target))]
        print(
            f"\n{name}\n" + "\n\n".join(tables.render(each) for each in shown if each), flush=True
        )
        written += [{"section": name} | row for row in rows]
        if arguments.output:
            tables.write(arguments.output, written)
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    tables.check_suffix(arguments.output)
    if arguments.config:
        raise Error("--config pins a kernel, which leaves nothing to tune")
    shape = _shape(arguments.file)
    source = layer_source(Case(shape, arguments.scales).layer) if shape else flags.source(arguments)
    if not (arguments.list or arguments.prepare):
        timing.torch_on_gpu()
    request = Request.of(source, arguments.target, None, flags.options(arguments))
    tuner = Tuner(request, arguments.function, arguments.limit or None)
    rows = tuner.candidates()
    if not arguments.list:
        _compile_all(partial(_compile_candidate, tuner), rows)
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
