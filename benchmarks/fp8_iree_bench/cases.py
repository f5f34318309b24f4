"""What the benchmark measures."""

from dataclasses import dataclass
from itertools import product

from compiler_plugin.layers import Activation, Cast, Layer, Matmul
from fp8_iree import api
from fp8_iree.compiler.layers import layer_source
from fp8_iree.measure.tables import Row
from fp8_iree.runtime import hardware
from fp8_iree.runtime.program import Program

Shape = tuple[int, int, int]

#: M, N and K: square problems, and DeepSeek-V3's layers.
LARGE = (
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 2112, 7168),
    (4096, 24576, 1536),
    (4096, 32768, 512),
    (4096, 7168, 16384),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
)
SMALL = (
    (512, 7168, 16384),
    (128, 7168, 16384),
    (128, 2112, 7168),
    (64, 7168, 2048),
    (16, 7168, 16384),
    (16, 4096, 4096),
    (1, 8192, 8192),
)

#: N and K of other models' layers, which the cost model's constants were not fitted on.
_LAYERS = {
    "Llama 3 8B, QKV": (6144, 4096),
    "Llama 3 8B, down": (4096, 14336),
    "Qwen 2.5 7B, up": (18944, 3584),
    "Qwen 2.5 7B, output": (3584, 3584),
    "GPT-2, up": (3072, 768),
    "GPT-2 XL, down": (1600, 6400),
}
MODELS = tuple((m, n, k) for (n, k), m in product(_LAYERS.values(), (8, 96, 640, 3000)))

SHAPE_SETS = {"suite": LARGE + SMALL, "large": LARGE, "small": SMALL, "models": MODELS}
FORMS = ("tensor-fast", "tensor-precise", "row-fast", "row-precise", "block")

#: The dense FP8 rate of an H100 SXM, and of an H200.
_FLOPS_A_MICROSECOND = 1979e6


def bytes_a_microsecond() -> float:
    """The most that the local card's memory moves in practice: an H200's, or else an H100's."""
    return 4.3e6 if any("H200" in gpu.name for gpu in hardware.local_gpus()) else 3.0e6


@dataclass(frozen=True)
class Case:
    """An FP8 matmul with f32 scales, and how to compile it."""

    shape: Shape
    #: A scale form, and after it the accumulation mode unless that is precise by nature.
    form: str
    gelu: str | None = None
    result: str = "bf16"
    dynamic_m: bool = False
    config: str | None = None

    @property
    def scales(self) -> str:
        return self.form.removesuffix("-fast").removesuffix("-precise")

    @property
    def accumulate(self) -> str:
        return "fast" if self.form.endswith("-fast") else "precise"

    @property
    def label(self) -> Row:
        return {"shape": "x".join(map(str, self.shape)), "form": self.form}

    @property
    def matmul(self) -> Matmul:
        return Matmul.of(self.scales, bias=self.result if self.gelu else None)

    @property
    def layer(self) -> Layer:
        m, n, k = self.shape
        gelu = [Activation(self.gelu)] if self.gelu else []
        return Layer.of(
            (None if self.dynamic_m else m, n, k), self.matmul, *gelu, Cast(self.result)
        )

    @property
    def floor(self) -> float:
        """The least possible time in microseconds, for arithmetic or for memory."""
        m, n, k = self.shape
        moved = m * k + n * k + 2 * m * n
        return max(2 * m * n * k / _FLOPS_A_MICROSECOND, moved / bytes_a_microsecond())

    def compile(self, target: str | None) -> Program:
        options = {"accumulate": self.accumulate, "config": self.config}
        return api.compile(layer_source(self.layer), target, **options)
