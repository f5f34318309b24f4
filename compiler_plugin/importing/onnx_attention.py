"""ONNX's `Attention` as plain linalg, which `raise-attention` fuses if its operands are FP8."""

from iree.compiler import ir

from compiler_plugin.dialects import attention, attention_as_linalg, indexed
from compiler_plugin.dialects.attention import Attention
from compiler_plugin.dialects.computation import Result
from compiler_plugin.importing import torch_values
from compiler_plugin.importing.torch_values import option
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import check
from compiler_plugin.ir.expressions import Load, binary, literal, resize
from compiler_plugin.ir.values import as_val
from compiler_plugin.spec.tensors import Dim


def convert(op: ir.Operation) -> None:
    queries, keys, values = (torch_values.tensor(operand, op) for operand in op.operands[:3])
    optional = torch_values.optional_operands(op, 7)[3:]
    mask, *past, lengths = (operand and torch_values.tensor(operand, op) for operand in optional)
    if any(x is not None for x in past) or len(op.results) > 1:
        raise ops.error_at(
            op, "Attention with past keys, or with more than one output, is not imported"
        )
    is_joined = queries.type.rank == 3
    all_heads, heads = (
        option(op, name, 1) if is_joined else tensors.static_shape(tensor)[1]
        for name, tensor in (("q_num_heads", queries), ("kv_num_heads", keys))
    )
    if not (all_heads and heads and all(tensors.static_shape(x)[-1] for x in (queries, values))):
        raise ops.error_at(op, "Attention needs static numbers and sizes of heads")

    def read(tensor: ir.Value, counts: dict[str, int], tokens: str, features: str) -> Load:
        batch, *_, length, width = tensors.shape_of(tensor)
        width //= (all_heads if "q" in counts else heads) if is_joined else 1
        middle = {tokens: length, **counts} if is_joined else {**counts, tokens: length}
        sizes = {"b": batch, **middle, features: width}
        return indexed.load(tensors.reshape(tensor, list(sizes.values())), tuple(map(Dim, sizes)))

    data = (
        read(queries, {"h": heads, "q": all_heads // heads}, "m", "d"),
        read(keys, {"h": heads}, "n", "d"),
        read(values, {"h": heads}, "n", "e"),
    )
    f32, indexing = ops.type_named("f32"), (*data[0].index[:-1], Dim("e"))
    scale = option(op, "scale", data[0].source.type.shape[-1] ** -0.5)
    scaled = binary("arith.mulf", attention.product(), literal(scale, f32))
    score = attention.changed_score(
        scaled, option(op, "softcap", 0), mask and _mask(mask, data, op)
    )
    result = Result(resize(attention.average(), ops.element_name(queries)), indexing)
    work = Attention(*data, attention.all_keys(), score, literal(1, f32), (result,))
    sizes = (option(op, f"{side}_window_size", -1) for side in ("left", "right"))
    before, after = (None if size < 0 else size for size in sizes)
    after = 0 if option(op, "is_causal", 0) else after
    work = work.with_window(before, after, lengths and indexed.load(lengths, (Dim("b"),)))
    *rows, width = tensors.shape_of(queries)
    width = work.size("e") * (all_heads if is_joined else 1)
    torch_values.replace(
        op, tensors.reshape(attention_as_linalg.expand(work, False), [*rows, width])
    )


def _mask(mask: ir.Value, data: tuple[Load, Load, Load], op: ir.Operation) -> Load:
    """The mask, without the dimensions along which it is broadcast."""
    queries, keys, _ = data
    sizes = {
        dim.axis: size
        for x in (queries, keys)
        for dim, size in zip(x.index, tensors.shape_of(x.source), strict=True)
    }
    own = zip(("b", "hq", "m", "n")[-mask.type.rank :], tensors.static_shape(mask), strict=True)
    axes = "".join(names for names, size in own if size != 1 or names == "n")
    shape = [sizes[axis] for axis in axes]
    count, wanted = (tensors.product(one) for one in (tensors.shape_of(mask), shape))
    fits = (
        count == wanted
        if isinstance(count, int) and isinstance(wanted, int)
        else as_val(count, "index").equals(wanted)
    )
    check(fits, op, "a size of Attention's mask must be the scores' own, or else a static 1")
    return indexed.load(tensors.reshape(mask, shape), tuple(map(Dim, axes)))
