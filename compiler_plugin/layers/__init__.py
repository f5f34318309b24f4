"""Common quantised layers as data. `layers.build` writes one as the linalg that a user would."""

from dataclasses import dataclass

from compiler_plugin.planning.problem import Dim, Indexing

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
    """`main(a, b, a_scale, b_scale[, bias][, result_scale])`. An FP8 result saturates."""

    #: `None` for a dynamic size.
    m: int | None
    n: int | None
    k: int | None
    scales: tuple[Indexing, Indexing] = SCALE_FORMS["tensor"]
    #: Add a bias for each column, and apply GELU in its "tanh" or its "erf" form.
    gelu: str | None = None
    operands: tuple[str, str] = ("f8E4M3FN", "f8E4M3FN")
    result: str = "bf16"
    #: How `a` and `b` are stored.
    layouts: tuple[Indexing, Indexing] = ((_M, _K), (_N, _K))
    #: Add a bias of this type for each column. With `gelu`, it defaults to the result's.
    bias: str | None = None
    #: Divide the result by one f32 number.
    result_scale: bool = False
