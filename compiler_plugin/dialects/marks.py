"""The attributes with which passes mark work that gets no kernel, or a slower one, and say why."""

from iree.compiler import ir

from compiler_plugin.ir import ops

LEFT_TO_IREE = "fp8.left_to_iree"
QUANTISER_LEFT_TO_IREE = "fp8.quantiser_left_to_iree"
ATTENTION_LEFT_TO_IREE = "fp8.attention_left_to_iree"
SLOW, COPIES = "fp8.slow", "fp8.copies"


def leave_to_iree(op: ir.Operation, reason: str, slow: bool) -> None:
    """Mark a matmul that gets no kernel. It is `slow` if the user could have expected one."""
    op.attributes[LEFT_TO_IREE] = ops.attribute(reason)
    if slow:
        op.attributes[SLOW] = ir.UnitAttr.get()


def why_left_to_iree(op: ir.Operation) -> str | None:
    return op.attributes[LEFT_TO_IREE].value if LEFT_TO_IREE in op.attributes else None


def has_slow_matmul(module: ir.Operation) -> bool:
    """Whether any matmul in the module is left to IREE with a warning."""
    return any(SLOW in op.attributes for op in ops.walk_host(module, "linalg.generic"))


def leave_quantiser_to_iree(op: ir.Operation, reason: str) -> None:
    """Mark a step of a quantisation that gets no kernel."""
    op.attributes[QUANTISER_LEFT_TO_IREE] = ops.attribute(reason)


def leave_attention_to_iree(op: ir.Operation, reason: str) -> None:
    op.attributes[ATTENTION_LEFT_TO_IREE] = ops.attribute(reason)


def note_copies(op: ir.Operation) -> None:
    """Mark an attention some of whose tensors are padded or transposed around it."""
    op.attributes[COPIES] = ir.UnitAttr.get()
