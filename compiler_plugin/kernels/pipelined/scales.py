"""Block scales, which each thread reads straight from global memory."""

from dataclasses import replace
from functools import cache

from compiler_plugin.gpu import promotion, widening
from compiler_plugin.gpu.fragments import Fragment, first_element
from compiler_plugin.gpu.promotion import BlockScales
from compiler_plugin.ir.values import Val, minimum
from compiler_plugin.kernels.pipelined.workgroup import Workgroup


def read_scales(workgroup: Workgroup, sums: Fragment, k: Val) -> BlockScales:
    """The scales of a wave's `sums` for the interval that starts at `k`."""
    return BlockScales(*(_along(workgroup, sums, axis, k) for axis in "mn"))


def _along(workgroup: Workgroup, sums: Fragment, axis: str, k: Val) -> dict[int, Val] | None:
    plan, dimension = workgroup.plan, "mn".index(axis)
    if axis not in plan.staged.scale_axes:
        return None
    sources, share = workgroup.arguments.sources(axis), plan.wave_share(axis)
    span, sizes = plan.scale_span(axis), workgroup.arguments.sizes
    first = workgroup.corner[axis] + workgroup.wave_offset(axis)
    if span == 1:
        first += first_element(sums.layout, workgroup.lane)[dimension]
    may_pass_k = not plan.has_whole_steps and plan.interval < plan.config.tile_k

    @cache
    def load(offset: int) -> Val:
        tensor = sources[offset // share].scale
        assert tensor
        position = {
            axis: first + offset % share,
            "k": minimum(k, sizes["k"] - 1) if may_pass_k else k,
        }
        if not plan.has_whole_tiles(axis):
            position[axis] = minimum(position[axis], sizes[axis] - 1)
        code = tensor.at(position).load(f"i{tensor.spec.bits}", invariant=True)
        scale = widening.as_f32(code, tensor.spec.element)
        # Past K the sums are zero, which an infinite scale would turn into NaN.
        return (k < sizes["k"]).select(scale, 0.0) if may_pass_k else scale

    return {at: load(at // span * span) for at in promotion.offsets_along(sums, dimension)}


def from_row(scales: BlockScales, first: int) -> BlockScales:
    """The scales for the part of a fragment that starts `first` rows down."""
    return replace(scales, rows=scales.rows and {at - first: s for at, s in scales.rows.items()})
