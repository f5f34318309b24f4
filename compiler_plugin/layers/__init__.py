"""Common quantised layers as data. `layers.build` writes one as a program."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import (
    MN,
    SPARSE_METADATA,
    SPARSE_VALUES,
    Dim,
    G,
    Indexing,
    TensorSpec,
)

_M, _N, _K, _K128 = Dim("m"), Dim("n"), Dim("k"), Dim("k", 128)

#: How each named scale form indexes the two operands' scales.
SCALE_FORMS: dict[str, tuple[Indexing, Indexing]] = {
    "tensor": ((), ()),
    "row": ((_M,), (_N,)),
    "block": ((_M, _K128), (Dim("n", 128), _K128)),
    "block-rows": ((_M, _K128), (_N, _K128)),
}

#: How the scales of a quantised M x N matrix are indexed.
BLOCKS: dict[str, Indexing] = {
    "tensor": (),
    "row": (_M,),
    "1x128": (_M, Dim("n", 128)),
    "128x128": (Dim("m", 128), Dim("n", 128)),
    "1x32": (_M, Dim("n", 32)),
}

#: The arguments of a gated `Linear`'s second product, by those of its first.
UP_NAMES = {
    "b": "up",
    "b_scale": "up_scale",
    "b_zero": "up_zero",
    "b_metadata": "up_metadata",
    "bias": "up_bias",
}


class Layer(ABC):
    """A program with one function, `main`. Subclasses have a field for the size of each axis."""

    @property
    @abstractmethod
    def arguments(self) -> dict[str, TensorSpec]:
        """By name, in order."""

    @property
    @abstractmethod
    def results(self) -> dict[str, TensorSpec]:
        """By name, in order."""

    def shape(self, spec: TensorSpec) -> list[int | None]:
        """A tensor's shape as it is stored, with `None` where that is dynamic."""
        sizes = [(getattr(self, dim.axis), dim.block) for dim in spec.stored_indexing]
        return [size and ceil_div(size, block) for size, block in sizes]


@dataclass(frozen=True)
class Quantise(Layer):
    """`main(x)` gives FP8 codes and f32 scales, with the same bits as `fp8_iree.quantize`."""

    #: `None` for a dynamic size.
    m: int | None
    n: int | None
    #: How the scales are indexed, in either order.
    block: Indexing = BLOCKS["1x128"]
    element: str = "bf16"
    result: str = "f8E4M3FN"
    #: Take the scales as a second argument, and give only the codes.
    given_scale: bool = False

    @property
    def arguments(self) -> dict[str, TensorSpec]:
        scale = {"scale": TensorSpec("f32", self.block)} if self.given_scale else {}
        return {"x": TensorSpec(self.element, MN)} | scale

    @property
    def results(self) -> dict[str, TensorSpec]:
        scale = {} if self.given_scale else {"scale": TensorSpec("f32", self.block)}
        return {"result": TensorSpec(self.result, MN)} | scale


@dataclass(frozen=True)
class Grouped(Layer):
    """`main(a, b, a_scale, b_scale, b_metadata, bounds, bias)`: a batch, or groups of rows.

    It takes only those that it has. A tensor that all groups share has no `stack`.
    """

    #: `None` for a dynamic size.
    g: int | None
    m: int | None
    n: int | None
    k: int | None
    operands: tuple[TensorSpec, TensorSpec]
    scales: tuple[TensorSpec, TensorSpec]
    #: What `bounds` holds: "offsets" or "counts". A batch has none.
    groups: str | None = None
    #: Add a bias of this type for each column of each group.
    bias: str | None = None
    result: str = "bf16"

    @property
    def arguments(self) -> dict[str, TensorSpec]:
        b = self.operands[1]
        specs = {
            **dict(zip(("a", "b", "a_scale", "b_scale"), self.operands + self.scales, strict=True)),
            "b_metadata": TensorSpec("i8", (_N, SPARSE_METADATA), b.stack) if b.is_sparse else None,
            "bounds": TensorSpec("i32", (), G) if self.groups else None,
            "bias": TensorSpec(self.bias, (_N,), G) if self.bias else None,
        }
        return {name: spec for name, spec in specs.items() if spec}

    @property
    def results(self) -> dict[str, TensorSpec]:
        return {"result": TensorSpec(self.result, MN, () if self.groups == "offsets" else G)}


@dataclass(frozen=True)
class Linear(Layer):
    """`main(a, b, a_scale, b_scale, a_zero, b_zero, b_metadata, tensor_scale, bias, result_scale)`.

    It takes only those that it has. Each pair is for `a` and then `b`. Integers and 4- and 6-bit
    floats are passed as i8, stored as `formats.ELEMENT_BITS` says. An FP8 result saturates.
    With a `gate`, `up` and its own parts and bias follow, each like that of `b`.
    """

    #: `None` for a dynamic size.
    m: int | None
    n: int | None
    k: int | None
    scales: tuple[Indexing | None, Indexing | None] = SCALE_FORMS["tensor"]
    #: Add a bias for each column, and apply GELU in its "tanh" or its "erf" form.
    gelu: str | None = None
    operands: tuple[str, str] = ("f8E4M3FN", "f8E4M3FN")
    #: "i32" gives the exact sum of integers that have no scales.
    result: str = "bf16"
    scale_types: tuple[str, str] = ("f32", "f32")
    zeros: tuple[TensorSpec | None, TensorSpec | None] = (None, None)
    layouts: tuple[Indexing, Indexing] = ((_M, _K), (_N, _K))
    result_layout: Indexing = MN
    #: One more f32 factor for the whole sum, as NVFP4 has.
    tensor_scale: bool = False
    #: Add a bias of this type for each column. With `gelu`, it defaults to the result's.
    bias: str | None = None
    #: Divide the result by one f32 number.
    result_scale: bool = False
    #: Multiply by `a` times a second weight, after this activation: "silu", or a form of GELU.
    gate: str | None = None
    #: Round the result to `unquantised`, quantise it as `Quantise` does, and give its scales too.
    result_block: Indexing | None = None
    unquantised: str = "bf16"
    #: Give the largest magnitude of the result too, from before any scaling and rounding.
    amax: bool = False
    #: `b` is 2:4 sparse, as `fp8_iree.compress_2to4` stores it.
    sparse: bool = False

    @property
    def arguments(self) -> dict[str, TensorSpec]:
        a_scale, b_scale = (
            None if indexing is None else TensorSpec(element, indexing)
            for element, indexing in zip(self.scale_types, self.scales, strict=True)
        )
        bias = self.bias or (self.gelu and self.rounded)
        specs = {
            "a": TensorSpec(self.operands[0], self.layouts[0]),
            "b": TensorSpec(
                self.operands[1], (_N, SPARSE_VALUES) if self.sparse else self.layouts[1]
            ),
            "a_scale": a_scale,
            "b_scale": b_scale,
            "a_zero": self.zeros[0],
            "b_zero": self.zeros[1],
            "b_metadata": TensorSpec("i8", (_N, SPARSE_METADATA)) if self.sparse else None,
            "tensor_scale": TensorSpec("f32", ()) if self.tensor_scale else None,
            "bias": TensorSpec(bias, (_N,)) if bias else None,
            "result_scale": TensorSpec("f32", ()) if self.result_scale else None,
        }
        if self.gate:
            specs |= {up: specs[name] for name, up in UP_NAMES.items()}
        return {name: spec for name, spec in specs.items() if spec}

    @property
    def rounded(self) -> str:
        """The type of the result, before any dynamic quantisation."""
        return self.result if self.result_block is None else self.unquantised

    @property
    def results(self) -> dict[str, TensorSpec]:
        specs = {
            "result": TensorSpec(self.result, self.result_layout),
            "scale": None if self.result_block is None else TensorSpec("f32", self.result_block),
            "amax": TensorSpec("f32", ()) if self.amax else None,
        }
        return {name: spec for name, spec in specs.items() if spec}
