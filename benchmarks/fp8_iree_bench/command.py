"""`fp8-iree bench`."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from tqdm import tqdm

from fp8_iree.cli import flags
from fp8_iree.errors import Error, from_compiler
from fp8_iree.measure import tables, timing
from fp8_iree.measure.compiling import compile_all
from fp8_iree.measure.tables import Row
from fp8_iree_bench import (
    attention_sections,
    cases,
    decoding,
    drawn,
    expert_sections,
    format_sections,
    gpu_sections,
    grouped_sections,
    growth,
    host_sections,
    language,
    layer_sections,
    memory,
    quantising_sections,
    sparse_sections,
    torch_sections,
    weight_sections,
)
from fp8_iree_bench.cases import Shape
from fp8_iree_bench.gpu_sections import Section, Speed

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
    "expert-matmuls": expert_sections.ExpertMatmuls,
    "experts": expert_sections.ExpertBlocks,
    "sparse": sparse_sections.SparseWeights,
    "attention": attention_sections.Attention,
    "attention-decode": attention_sections.Decoding,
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
    "decode": decoding.decode_times,
    "loss": language.losses,
    "cpu-generate": language.generation_times,
    "load": language.loading_memory,
    "growth": growth.growth,
}
_LAYER_SECTIONS = {
    "layer": layer_sections.layer_times,
    "startup": layer_sections.startup_times,
    "generate": layer_sections.generation_times,
}
_SECTIONS = ("speed", "drawn", *_FIXED_SECTIONS, *_LAYER_SECTIONS, *_HOST_SECTIONS, "amd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sections = (
        f"any of {', '.join(_SECTIONS)} (default: speed); memory and the last eight need no GPU"
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=sections)
    shapes = f"for speed and amd: MxNxK, or {', '.join(cases.SHAPE_SETS)} (default: suite)"
    parser.add_argument("--shapes", nargs="+", type=_shapes, metavar="SHAPE", help=shapes)
    forms = f"for speed and amd: any of {', '.join(cases.FORMS)} (the default); block-rows; mx"
    choices = (*cases.FORMS, "block-rows", "mx")
    parser.add_argument("--forms", nargs="+", choices=choices, metavar="FORM", help=forms)
    parser.add_argument("--seed", type=int, default=0, help="for drawn: which shapes (default: 0)")
    parser.add_argument("--target", help="default: the local GPU")
    parser.add_argument("--prepare", action="store_true", help=flags.PREPARE)
    parser.add_argument("-o", "--output", type=Path, help="also write the rows, as .csv or .json")
    layer_sections.add_arguments(parser)
    parser.set_defaults(handler=_bench)


def _shapes(text: str) -> Sequence[Shape]:
    if shape := flags.shape(text):
        return [shape]
    if text not in cases.SHAPE_SETS:
        raise argparse.ArgumentTypeError(f"'{text}' is neither MxNxK nor the name of a set")
    return cases.SHAPE_SETS[text]


def _amd_tables(
    target: str | None, shapes: list[Shape], forms: list[str] | None
) -> list[list[Row]]:
    with from_compiler():  # the other sections also run on a machine with no compiler
        from fp8_iree_bench.amd import section

    scales = [cases.Case(shapes[0], form).scales for form in forms or ()]
    rows = list(section.estimates(target, shapes, list(dict.fromkeys(scales or section.FORMS))))
    return [rows, list(section.summary(rows))]


def _bench(arguments: argparse.Namespace) -> int:
    names, target = arguments.sections or ["speed"], arguments.target
    if unknown := [name for name in names if name not in _SECTIONS]:
        raise Error(f"unknown section '{unknown[0]}'; the sections are {', '.join(_SECTIONS)}")
    if arguments.prepare and not target:
        raise Error("--prepare needs --target")
    if "mx" in (arguments.forms or ()) and {"speed", "drawn"} & {*names}:
        raise Error("the form mx is for the section amd; the section mx times it")
    tables.check_suffix(arguments.output)
    shapes = [shape for named in arguments.shapes or [cases.SHAPE_SETS["suite"]] for shape in named]
    makers: dict[str, Callable[[str | None], Section]] = {
        "speed": partial(Speed, shapes=shapes, forms=arguments.forms or cases.FORMS),
        "drawn": partial(
            drawn.Drawn, shapes=drawn.shapes(arguments.seed), forms=arguments.forms or drawn.FORMS
        ),
        **_FIXED_SECTIONS,
    }
    sections = {name: makers[name](target) for name in names if name in makers}
    if not arguments.prepare and any(section.needs_torch_on_gpu for section in sections.values()):
        torch = timing.torch_on_gpu()
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in microseconds")
    needed = [case for section in sections.values() for trial in section.trials() for case in trial]
    compile_all(lambda case: case.compile(target), list(dict.fromkeys(needed)))
    if arguments.prepare:
        return 0

    written: list[Row] = []
    for name in names:
        if section := sections.get(name):
            rows = [
                section.measure(*trial)
                for trial in tqdm(section.trials(), name, leave=False, disable=None)
            ]
            shown = [rows, list(section.summary(rows))]
        elif name == "amd":
            shown = _amd_tables(target, shapes, arguments.forms)
            rows = shown[0]
        else:
            run = _LAYER_SECTIONS.get(name)
            rows = list(run(arguments) if run else _HOST_SECTIONS[name](target))
            shown = [list(table) for _, table in groupby(rows, lambda row: next(iter(row)))]
        print(
            f"\n{name}\n" + "\n\n".join(tables.render(table) for table in shown if table),
            flush=True,
        )
        written += [{"section": name} | row for row in rows]
        if arguments.output:
            tables.write(arguments.output, written)
    return 0
