"""StableHLO's dots, with the meaning that XLA gives them."""

import json

from iree.compiler import ir

from compiler_plugin.importing import blocks
from compiler_plugin.importing.blocks import Blocked, Step
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val

_BLOCK_SCALED_DOT = "__op$block_scaled_dot"


def accumulate_in_f32(dot: ir.Operation) -> None:
    """Make a dot sum in f32 and round once, as XLA does.

    IREE would round each partial sum to the type of the result.
    """
    narrow = dot.result.type
    if isinstance(narrow.element_type, ir.FloatType) and narrow.element_type.width < 32:
        type = ops.with_element(narrow, ops.type_named("f32"))
        wide = ops.create(dot.name, dot.operands, [type], **ops.attributes_of(dot))
        ops.replace(dot, ops.create("stablehlo.convert", wide.results, [narrow]).results)


def decompose(composite: ir.Operation) -> None:
    """Replace a composite, such as `xla.scaled_dot`, by a call of its decomposition."""
    callee = composite.attributes["decomposition"]
    call = ops.create("func.call", composite.operands, composite.results.types, callee=callee)
    ops.replace(composite, call.results)


def block_scaled_dot(call: ir.Operation) -> None:
    """Convert `jax.nn.scaled_matmul`.

    It takes [B, M, K] and [B, N, K], their scales, and perhaps a global scale.
    """
    if call.attributes["call_target_name"].value != _BLOCK_SCALED_DOT:
        return
    operands, rank = list(call.operands), call.result.type.rank
    is_static = all(operand.type.has_static_shape for operand in operands)
    if (
        len(operands) not in (4, 5)
        or not is_static
        or {x.type.rank for x in operands[:4]} != {rank}
    ):
        raise ops.error_at(
            call, f"{_BLOCK_SCALED_DOT} takes two operands and their scales, of static sizes"
        )
    *batch, m, n, k = range(rank + 1)
    extents = [*tensors.shape_of(call.result), operands[0].type.shape[-1]]

    def along(rows: int, block: int) -> list[Step]:
        return [*((loop, 1) for loop in (*batch, rows)), (k, block)]

    factors = [
        Blocked("lhs", operands[0], along(m, 1)),
        Blocked("lhs_scales", operands[2], along(m, _block(call, operands[2]))),
        Blocked("rhs", operands[1], along(n, 1)),
        Blocked("rhs_scales", operands[3], along(n, _block(call, operands[3]))),
    ]
    sums = blocks.scaled_product(factors, extents, call)
    element = call.result.type.element_type

    def finish(elements: list[Val]) -> Val:
        value, *scale = elements
        return (value * scale[0].to("f32") if scale else value).to(str(element))

    overall = [Blocked.scalar("global_scale", scale) for scale in operands[4:]]
    ops.replace(call, [blocks.elementwise(sums, overall, element, finish, call)])


def _block(call: ir.Operation, scale: ir.Value) -> int:
    text = getattr(ops.attributes_of(call).get("backend_config"), "value", None) or "{}"
    try:
        config = json.loads(text).get("block_scaled_dot_backend_config", {})
        given = int(config.get("block_size") or 0)
    except (AttributeError, TypeError, ValueError):
        raise ops.error_at(call, f"cannot read the backend_config of {_BLOCK_SCALED_DOT}") from None
    return given or int(max(1, call.operands[0].type.shape[-1] // max(1, scale.type.shape[-1])))
