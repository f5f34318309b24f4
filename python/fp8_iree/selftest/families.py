"""Lists a target's families of kernels, each as one small program.

Nothing here names a chip. The families follow from the target's instructions, and from the parts
that its planner offers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from compiler_plugin.layers import (
    BLOCKS,
    SCALE_FORMS,
    Activation,
    Attend,
    Cast,
    Experts,
    Gate,
    GatedPair,
    Input,
    Layer,
    Matmul,
    Operand,
    Quantise,
)
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.formats import INTEGERS
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import Gpu
from compiler_plugin.targets.instructions import Instruction
from fp8_iree.compiler.layers import layer_source
from fp8_iree.compiler.request import Request
from fp8_iree.measure.tuner import Tuner
from fp8_iree.runtime import devices

Shape = tuple[int, int, int]

_E4M3 = "f8E4M3FN"
_GROUPS = 3
_NARROW = Matmul(Operand.parse("f16[m,k]"), Operand.parse("si4[n,k]", "f16[n,k/128]"))
#: The fields of a configuration that only size a kernel. Each of the others chooses a part.
_SIZES = ("tile_m", "tile_n", "tile_k", "stages", "groups_m", "groups_n", "band")


@dataclass(frozen=True)
class Family:
    """A program whose kernel stands for a family, and the options that make it do so."""

    name: str
    layer: Layer
    options: dict[str, Any] = field(default_factory=dict)
    #: Whether M is known only at the call.
    has_dynamic_rows: bool = False


@dataclass(frozen=True)
class Subject:
    """What is under test: a target's code on a device, compiled with the user's options."""

    target: str
    device: str
    options: dict[str, Any]

    @property
    def shapes(self) -> tuple[Shape, Shape]:
        """A problem that gives a processor several tiles, and one of a few rows."""
        if devices.is_simulator(self.device):
            return (300, 256, 512), (7, 256, 1024)
        return (1500, 2304, 768), (7, 2304, 4096)

    def request(self, family: Family) -> Request:
        layer = replace(family.layer, m=None) if family.has_dynamic_rows else family.layer
        # The simulator's problems are small, so it stands for a small chip.
        size = {"processors": 4} if devices.is_simulator(self.device) else {}
        options = size | self.options | family.options
        return Request.of(layer_source(layer), self.target, self.device, options)


def families(subject: Subject) -> list[Family]:
    many_rows, few_rows = subject.shapes
    plain = Family("", Layer.of(many_rows, Matmul.of("row")))
    fast = replace(plain, options={"accumulate": "fast"})
    # K is split only where there are processors to spare.
    thin = Family("", Layer.of((7, 256, few_rows[2]), Matmul.of("row")), {"processors": None})
    target = subject.request(plain).options.target
    assert isinstance(target, Gpu)
    listed = (each for used in target.instructions for each in _of_instruction(used, many_rows))
    # Instructions that differ only in shape give the same program.
    typed = {family.name: family for family in listed}.values()
    narrow = Family("", Layer.of(few_rows, _NARROW))
    parts = list(_of_parts(subject, plain, fast, thin, narrow))
    # An instruction's own scales are loaded and shared in ways of their own.
    for scaled in [family for family in typed if "a_scale" in family.layer.arguments][:1]:
        parts += [replace(f, name=f"{f.name}, with MX scales") for f in _of_parts(subject, scaled)]
    return [*typed, *_of_forms(many_rows, few_rows), *_of_blocks(many_rows[0]), *parts]


def _pairs(instruction: Instruction) -> list[tuple[str, str]]:
    """One pair of equal operand types, and as few further pairs as it takes to use every type."""
    offered = sorted(instruction.operand_types)
    chosen = [pair for pair in offered if pair[0] == pair[1]][:1]
    while unused := set(chain(*offered)) - set(chain(*chosen)):
        chosen.append(max(offered, key=lambda pair: len(unused & {*pair})))
    return chosen


def _of_instruction(instruction: Instruction, shape: Shape) -> Iterator[Family]:
    scale = instruction.block_scale
    for pair in _pairs(instruction):
        a, b = (
            Operand.parse(
                f"{element}[{rows},k]", f"{scale.format}[{rows},k/{scale.block}]" if scale else None
            )
            for element, rows in zip(pair, "mn", strict=True)
        )
        matmul = Matmul(a, b, element="i32" if pair[0] in INTEGERS else "f32")
        name = " x ".join(pair) + (f", {scale.format} scales of {scale.block}" if scale else "")
        if instruction.is_sparse:
            matmul, name = matmul.sparse, f"{name}, 2:4 sparse"
        yield Family(name, Layer.of(shape, matmul))


def _of_forms(shape: Shape, few_rows: Shape) -> Iterator[Family]:
    """What every target has around its instructions."""
    (m, n, k), rows, bf16 = shape, Matmul.of("row"), Cast("bf16")

    def matmul(a: str, b: str, **more: Any) -> Matmul:
        return Matmul(Operand.parse(a), Operand.parse(b), **more)

    for form in SCALE_FORMS:
        yield Family(f"{form} scales", Layer.of(shape, Matmul.of(form), bf16))
    yield Family("fast sums", Layer.of(shape, rows, bf16), {"accumulate": "fast"})
    yield Family("few rows", Layer.of(few_rows, Matmul.of("block"), bf16))
    yield Family("dynamic rows", Layer.of(shape, rows, bf16), has_dynamic_rows=True)
    yield Family("ragged sizes", Layer.of((m - 1, n - 3, k - 5), rows, bf16), {"repack": False})
    transposed = Layer.of(shape, matmul(f"{_E4M3}[m,k]", f"{_E4M3}[k,n]"))
    yield Family("transposed weights", transposed, {"repack": False})
    yield Family("4-bit weights", Layer.of(few_rows, _NARROW))
    biased = Matmul.of("row", bias="bf16")
    yield Family("bias and GELU", Layer.of(shape, biased, Activation("erf"), bf16))
    yield Family("gated pair", Layer.of(shape, GatedPair(rows, Activation("silu")), bf16))
    yield Family("fused quantiser", Layer.of(shape, rows, Quantise(BLOCKS["1x128"])))
    for block in ("row", "tensor"):
        quantiser = Layer.of((m, n), Input("bf16"), Quantise(BLOCKS[block]))
        yield Family(f"{block} quantiser", quantiser)
    batched = matmul(f"{_E4M3}[g,m,k]", f"{_E4M3}[g,n,k]")
    yield Family("batched", Layer.of((m // _GROUPS, n, k, _GROUPS), batched))
    grouped = matmul(f"{_E4M3}[m,k]", f"{_E4M3}[g,n,k]", groups="offsets")
    yield Family("grouped", Layer.of((*shape, _GROUPS), grouped))


def _of_blocks(tokens: int) -> Iterator[Family]:
    """The kernels of a transformer that are not only matmuls."""
    codes = (Operand.parse(f"{_E4M3}[b,{axes}]") for axes in ("m,h,q,d", "n,h,d", "n,h,e"))
    operands: Any = tuple(codes)
    attend = Attend(operands, (2, 2, 128, 128), TensorSpec.parse("f32[b,m,h,q,e]"), 2**-4)
    causal, cached = replace(attend, window=(None, 0)), replace(attend, has_lengths=True)
    yield Family("causal attention", Layer.of((tokens // 3, tokens // 3, None, 1), causal))
    yield Family("attention over a cache", Layer.of((1, 1100, None, 2), cached))

    rows, weights = Operand.parse(f"{_E4M3}[m,k]", "f32[m]"), Operand.parse(f"{_E4M3}[g,n,k]")
    product = Matmul(rows, weights, groups="offsets", input=("f32", Quantise(BLOCKS["row"])))
    experts = Experts(product, product, Gate("silu"), ("f32", "i32", "f32"), 2)
    yield Family("mixture of experts", Layer.of((tokens // 10, 128, 128, 20), experts))


def _of_parts(subject: Subject, *problems: Family) -> Iterator[Family]:
    """For each part that the planner offers, the best-predicted kernel that has it."""
    seen: set[str] = set()
    for problem in problems:
        for row in Tuner(subject.request(problem), None, None).candidates():
            parts = {
                f"{name}={value}" if isinstance(value, str) else name
                for name, value in KernelConfig.parse(row["config"]).changes().items()
                if name not in _SIZES
            }
            if new := sorted(parts - seen):
                seen |= parts
                options = problem.options | {"config": row["config"]}
                yield Family(", ".join(new), problem.layer, options)
