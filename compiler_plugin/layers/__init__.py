"""Common quantised layers as data. `layers.build` writes one as a program."""

from dataclasses import dataclass

from compiler_plugin.planning.problem import MN, Dim, Indexing, TensorSpec

_M, _N, _K, _K128 = Dim("m"), Dim("n"), Dim("k"), Dim("k", 128)

#: How each named scale form indexes the two operands' scales.
SCALE_FORMS: dict[str, tuple[Indexing, Indexing]] = {
    "tensor": ((), ()),
    "row": ((_M,), (_N,)),
    "block": ((_M, _K128), (Dim("n", 128), _K128)),
    "block-rows": ((_M, _K128), (_N, _K128)),
}


@dataclass(frozen=True)
class Linear:
    """`main(a, b, a_scale, b_scale, a_zero, b_zero, tensor_scale, bias, result_scale)`.

    It takes only those that it has. Each pair is for `a` and then `b`. Integers and 4- and 6-bit
    floats are passed as i8, stored as `formats.ELEMENT_BITS` says. An FP8 result saturates.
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

    @property
    def arguments(self) -> dict[str, TensorSpec]:
        """By name, in order."""
        a_scale, b_scale = (
            None if indexing is None else TensorSpec(element, indexing)
            for element, indexing in zip(self.scale_types, self.scales, strict=True)
        )
        bias = self.bias or (self.gelu and self.result)
        specs = {
            "a": TensorSpec(self.operands[0], self.layouts[0]),
            "b": TensorSpec(self.operands[1], self.layouts[1]),
            "a_scale": a_scale,
            "b_scale": b_scale,
            "a_zero": self.zeros[0],
            "b_zero": self.zeros[1],
            "tensor_scale": TensorSpec("f32", ()) if self.tensor_scale else None,
            "bias": TensorSpec(bias, (_N,)) if bias else None,
            "result_scale": TensorSpec("f32", ()) if self.result_scale else None,
        }
        return {name: spec for name, spec in specs.items() if spec}

    def shape(self, spec: TensorSpec) -> list[int | None]:
        """A tensor's shape as it is stored, with `None` where that is dynamic."""
        sizes = [(getattr(self, dim.axis), dim.block) for dim in spec.stored_indexing]
        return [size and -(-size // block) for size, block in sizes]
