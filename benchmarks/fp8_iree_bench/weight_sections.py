"""The benchmark's measurements of 16-bit and FP8 activations against integer weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench import peers
from fp8_iree_bench.cases import Shape
from fp8_iree_bench.gpu_sections import Section, speedups_over
from fp8_iree_bench.stored import LayerCase, StoredOperands

#: The activations' type, the weights' type, and how the weights' scales are indexed.
FORMS = {
    "bf16-s4": ("bf16", "si4", "n,k/128"),
    "bf16-s8": ("bf16", "si8", "n"),
    "f16-s8-bias": ("f16", "si8", "n"),
    "e4m3-s4": ("f8E4M3FN", "si4", "n,k/128"),
}


def layer(shape: Shape, form: str) -> Layer:
    element, narrow, scale = FORMS[form]
    wide, x_scale = (element, None) if element.endswith("16") else ("bf16", "bf16[m]")
    x = Operand.parse(f"{element}[m,k]", x_scale)
    weights = Operand.parse(f"{narrow}[n,k]", f"{wide}[{scale}]")
    return Layer.of(shape, Matmul(x, weights, wide if form.endswith("-bias") else None), Cast(wide))


@dataclass(frozen=True)
class NarrowWeights(Section):
    """Narrow weights as stored, beside cuBLAS on widened ones and Humming on repacked ones."""

    def trials(self) -> Sequence[tuple[LayerCase, ...]]:
        square = [
            ((m, 8192, 8192), f) for f in FORMS if "bias" not in f for m in (1, 16, 128, 4096)
        ]
        cases = (*square, ((3456, 4096, 8192), "f16-s8-bias"))
        return [(LayerCase(layer(*fields)),) for fields in cases]

    def measure(self, *cases: LayerCase) -> Row:
        (case,) = cases
        operands = StoredOperands(case.layer)
        others = {peers.TORCH: _cublas(operands)}
        if find_spec("humming") and "bias" not in case.layer.arguments:
            others["humming"] = _humming(operands)
        for name, call in others.items():
            operands.check_peer(call(), name)
        ours = operands.checked_call(case.compile(self.target))
        return case.label | timing.microseconds_by_name({"ours": ours, **others})

    def summary(self, rows: Sequence[Row]) -> Iterator[Row]:
        for x in dict.fromkeys(row["a"] for row in rows):
            if speedups := speedups_over("humming", [row for row in rows if row["a"] == x]):
                yield {"a": x} | speedups


def _cublas(operands: StoredOperands) -> peers.Call:
    linear, stored = timing.torch_on_gpu().nn.functional.linear, operands.stored
    x, weights = (operands.dequantised(name).to(operands.dtype) for name in "ab")
    return lambda: linear(x, weights, stored.get("bias"))


def _humming(operands: StoredOperands) -> peers.Call:
    from humming.layer import HummingLayer

    made, stored = operands.layer, operands.stored
    bits, scales = made.arguments["b"].bits, stored["b_scale"].reshape(made.n, -1)
    group = 0 if scales.shape[1] == 1 else stored["a"].shape[1] // scales.shape[1]
    peer = HummingLayer(
        shape_n=made.n,
        shape_k=made.k,
        weight_config={"dtype": f"uint{bits}", "group_size": group},
        input_config={"dtype": "float8e4m3"} if "a_scale" in stored else None,
        torch_dtype=operands.dtype,
    ).cuda()
    # Its codes are unsigned, with half of their range taken off.
    codes = stored["b"] ^ {4: 0x88, 8: 0x80}[bits]
    peer.load_from_tensors(
        {"weight": codes.view(timing.torch_on_gpu().int32), "weight_scale": scales}
    )
    peer.transform()
    x_scale = stored["a_scale"].float()[:, None] if "a_scale" in stored else None
    return lambda: peer(stored["a"], input_scale=x_scale)
