"""ONNX's four-bit constants, which are packed two to a byte with no regard for rows."""

import math

from iree.compiler import ir

from compiler_plugin.importing import torch_values
from compiler_plugin.ir import constants, ops, packing, tensors
from compiler_plugin.rounding import ceil_div

#: The types that hold four-bit integers, a byte each, until `raise` finds the codes. Torch's ops
#: know no four-bit integers.
WIDENED = {"si4": "si8", "ui4": "ui8"}


def constant(op: ir.Operation) -> None:
    name, data = torch_values.element_name(op.result), ops.attributes_of(op).get("torch.onnx.value")
    if name not in (*WIDENED, "f4E2M1FN") or data is None:
        return
    shape = torch_values.builtin_type(op.result.type, op).shape
    count = math.prod(shape)
    size = ceil_div(count, 2)
    data = constants.retyped(data, tensors.tensor_type([size], ops.type_named("ui8")))
    type = ops.type_named(f"!torch.vtensor<[{size}],ui8>")
    stored = ops.create(op.name, [], [type], **{**ops.attributes_of(op), "torch.onnx.value": data})
    words, element = torch_values.tensor(stored.result, op), WIDENED.get(name, name)
    if shape and shape[-1] % 2 == 0:
        codes = packing.unpack(tensors.reshape(words, [*shape[:-1], shape[-1] // 2]), element)
    else:
        codes = tensors.reshape(tensors.corner(packing.unpack(words, element), [count]), shape)
    torch_values.replace(op, codes)
