"""The steps that begin a layer, each of which makes its matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from compiler_plugin.layers.later_steps import Activation, Cast, Quantise
from compiler_plugin.layers.layer import Step, Tensors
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


def _present(**specs: TensorSpec | None) -> Tensors:
    return {name: spec for name, spec in specs.items() if spec}


@dataclass(frozen=True)
class Input(Step):
    """A first step, whose matrix is the argument `x`."""

    element: str

    @property
    def arguments(self) -> Tensors:
        return {"x": TensorSpec(self.element, MN)}

    def results(self, before: Tensors) -> Tensors:
        return {"result": self.arguments["x"]}


@dataclass(frozen=True)
class Operand:
    """One operand of a matmul, whose value is `(codes - zero) * scale`."""

    codes: TensorSpec
    scale: TensorSpec | None = None
    zero: TensorSpec | None = None

    @staticmethod
    def parse(codes: str, scale: str | None = None, zero: str | None = None) -> Operand:
        """An operand whose tensors are written as `explain` prints them, such as "f32[n,k/128]"."""
        parts = (TensorSpec.parse(text) if text else None for text in (scale, zero))
        return Operand(TensorSpec.parse(codes), *parts)


@dataclass(frozen=True)
class Matmul(Step):
    """A first step, whose matrix is the product of `a` and `b`. Its tensors may have the axis G."""

    a: Operand
    b: Operand
    #: The type of a bias for each column, if one is added.
    bias: str | None = None
    #: Multiply the sums by one more f32 number for each matrix of `b`, as NVFP4 does.
    tensor_scale: bool = False
    #: What the argument `bounds` holds, if the rows are in groups: "offsets" or "counts".
    groups: str | None = None
    #: The product's type. "i32" gives the exact sum of integers that have no scales.
    element: str = "f32"
    #: The type of the argument `a` if it holds floats, and the step that makes its codes. Only a
    #: `Cast` then takes `a_scale`.
    input: tuple[str, Cast | Quantise] | None = None

    @staticmethod
    def of(form: str, bias: str | None = None) -> Matmul:
        """A matmul of K-major E4M3 operands, with f32 scales in one of the `SCALE_FORMS`."""
        a, b = (
            Operand(TensorSpec("f8E4M3FN", (rows, _K)), TensorSpec("f32", scale))
            for rows, scale in zip((_M, _N), SCALE_FORMS[form], strict=True)
        )
        return Matmul(a, b, bias)

    @property
    def sparse(self) -> Matmul:
        """The same matmul with a 2:4 sparse `b`, as `fp8_iree.compress_2to4` stores it."""
        codes = replace(self.b.codes, indexing=(_N, SPARSE_VALUES))
        return replace(self, b=replace(self.b, codes=codes))

    @property
    def arguments(self) -> Tensors:
        a, b, stack = self.a, self.b, self.b.codes.stack
        if self.input:
            element, step = self.input
            a = Operand(replace(a.codes, element=element), a.scale if step.arguments else None)
        return _present(
            a=a.codes,
            b=b.codes,
            a_scale=a.scale,
            b_scale=b.scale,
            a_zero=a.zero,
            b_zero=b.zero,
            b_metadata=TensorSpec("i8", (_N, SPARSE_METADATA), stack)
            if b.codes.is_sparse
            else None,
            bounds=TensorSpec("i32", (), G) if self.groups else None,
            tensor_scale=TensorSpec("f32", (), stack) if self.tensor_scale else None,
            bias=TensorSpec(self.bias, (_N,), stack) if self.bias else None,
        )

    @property
    def weights(self) -> Tensors:
        """The arguments that belong with `b`, and not with `a`."""
        shared = "a", "a_scale", "a_zero", "bounds"
        return {name: spec for name, spec in self.arguments.items() if name not in shared}

    def results(self, before: Tensors) -> Tensors:
        return {"result": TensorSpec(self.element, MN, self.a.codes.stack)}


@dataclass(frozen=True)
class GatedPair(Step):
    """A first step, `activation(gate) * up`, where `up` is `gate` with its own `b` and bias."""

    gate: Matmul
    activation: Activation

    @property
    def up_names(self) -> dict[str, str]:
        """For each argument of `gate` that `up` does not share, the name of `up`'s own."""
        return {name: f"up_{name}" for name in self.gate.weights}

    @property
    def arguments(self) -> Tensors:
        shared = self.gate.arguments
        return shared | {up: shared[name] for name, up in self.up_names.items()}

    def results(self, before: Tensors) -> Tensors:
        return self.gate.results(before)


@dataclass(frozen=True)
class Gate:
    """`activation(slope * gate) / slope * (up + shift)`, once both are cut off at `limit`.

    `gate` is cut off only from above.
    """

    activation: str
    slope: float = 1.0
    shift: float = 0.0
    limit: float = math.inf


@dataclass(frozen=True)
class Experts(Step):
    """A first step: a mixture of G gated MLPs, whose tokens have N features and K hidden ones.

    Each token has `top` choices of expert, and a weight for each.
    """

    #: The grouped matmuls of gate and up, which are alike, and of down. Each names its own axes.
    up: Matmul
    down: Matmul
    gate: Gate
    #: The types of the tokens, the choices and their weights.
    elements: tuple[str, str, str]
    top: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"top": self.top}

    @property
    def projections(self) -> dict[str, Matmul]:
        return {"gate": self.up, "up": self.up, "down": self.down}

    @property
    def arguments(self) -> Tensors:
        def in_layer(role: str, spec: TensorSpec) -> TensorSpec:
            axes = {} if role == "down" else {"n": "k", "k": "n"}
            dims = (replace(dim, axis=axes.get(dim.axis, dim.axis)) for dim in spec.indexing)
            return replace(spec, indexing=tuple(dims))

        by_choice = _M, Dim("top")
        specs = map(TensorSpec, self.elements, (MN, by_choice, by_choice))
        return dict(zip(("x", "choices", "weights"), specs, strict=True)) | {
            f"{role}_{name}": in_layer(role, spec)
            for role, matmul in self.projections.items()
            for name, spec in matmul.weights.items()
        }

    def results(self, before: Tensors) -> Tensors:
        return {"result": self.arguments["x"]}


@dataclass(frozen=True)
class Attend(Step):
    """A first step: attention of M queries on N keys, in a batch of G. It has the op's axes."""

    dynamic = "mng"

    #: The queries, the keys and the values. Floats are quantised, and FP8 may have a scale.
    operands: tuple[Operand, Operand, Operand]
    #: The sizes of H, Q, D and E.
    heads: tuple[int, int, int, int]
    result: TensorSpec
    scale: float
    #: How many keys a query sees before its own, and after it, where that is limited.
    window: tuple[int | None, int | None] = (None, None)
    softcap: float | None = None
    #: A bias, or in i1 a mask.
    mask: TensorSpec | None = None
    #: Whether `lengths` gives each sequence's keys, of which the queries' are then the last.
    has_lengths: bool = False
    #: Whether `centre` is subtracted from float keys, which changes no softmax.
    has_centre: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip("hqde", self.heads, strict=True))

    @property
    def arguments(self) -> Tensors:
        queries, keys, values = self.operands
        by_feature = tuple(map(Dim, "bhd"))
        return _present(
            queries=queries.codes,
            keys=keys.codes,
            values=values.codes,
            queries_scale=queries.scale,
            keys_scale=keys.scale,
            values_scale=values.scale,
            mask=self.mask,
            lengths=TensorSpec("i32", (Dim("b"),)) if self.has_lengths else None,
            centre=TensorSpec(keys.codes.element, by_feature) if self.has_centre else None,
        )

    def results(self, before: Tensors) -> Tensors:
        return {"result": self.result}
