"""Makes a tile's values out of an operand's codes, with the zero point and scale on the way."""

from dataclasses import dataclass
from functools import cached_property

from compiler_plugin.gpu import widening
from compiler_plugin.gpu.arguments import Sizes, Source
from compiler_plugin.gpu.widening import Widening
from compiler_plugin.ir.values import Val, as_val
from compiler_plugin.planning.staging import Staging
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import Gpu


@dataclass(frozen=True)
class Dequantiser:
    """Dequantises one operand's codes.

    A part is its scale or its zero point, and a position always lies inside the operand.
    """

    source: Source
    staging: Staging
    target: Gpu

    @cached_property
    def widening(self) -> Widening:
        staging = self.staging
        zero_width = (staging.zero or staging.stored).bits
        formats = staging.stored.element, staging.element
        return Widening(*formats, self.target, staging.factor, zero_width)

    def read(self, part: TensorSpec, position: Sizes) -> Val:
        """Start reading a part's code. Nothing here waits for it."""
        tensor = self.source.zero if part is self.staging.zero else self.source.scale
        assert tensor is not None
        type = f"i{max(part.bits, 8)}"
        if isinstance(tensor, Val):
            return tensor.bitcast(type).to("i32")
        return tensor.at(position).load(type).to("i32")

    def number(self, part: TensorSpec, position: Sizes, code: Val) -> Val:
        """Convert a code from `read` into the scale or zero point that `words` and `pair` take."""
        if part.packing > 1 and part.indexing:
            last = part.indexing[-1]
            code >>= as_val(position[last.axis]) // last.block % 2 * 4
        if part is self.staging.zero and not self.staging.centres_exactly:
            return widening.as_f32(code, part.element)
        return self.widening.pairs.splat(code, part.element)

    def words(self, word: Val, spacing: int, scale: Val | None, zero: Val | None) -> list[Val]:
        """Widen a word's codes as `Widening.words` does, and apply the zero point and the scale."""
        widened = self.widening.words(word, spacing, self._exact(zero))
        return [self._finished(converted, scale, zero) for converted in widened]

    def pair(self, codes: Val, scale: Val | None, zero: Val | None) -> Val:
        """Widen two codes as `Widening.pair` does, and apply the zero point and the scale."""
        return self._finished(self.widening.pair(codes, self._exact(zero)), scale, zero)

    def _exact(self, zero: Val | None) -> Val | None:
        return zero if self.staging.centres_exactly else None

    def _finished(self, word: Val, scale: Val | None, zero: Val | None) -> Val:
        if zero is not None and not self.staging.centres_exactly:
            word = self.widening.pairs.subtract_rounding(word, zero)
        return word if scale is None else self.widening.pairs.multiply(word, scale)
