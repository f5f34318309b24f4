"""`scaled_dot_product_attention`: the function, and the op behind it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compiler_plugin.layers import Attend, Layer, Operand
from compiler_plugin.spec.attention import HEAD_SIZES
from compiler_plugin.spec.tensors import Dim, TensorSpec
from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import FLOATS, FP8, as_bits, element, text_of
from fp8_iree.torch.ops import calls, gradients

#: About how many keys are averaged to find their centre. Any point near them would do.
_SAMPLED_KEYS = 64


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    lengths: Tensor | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """Attention in FP8, with the arguments of PyTorch's function of this name, and some more.

    An operand that holds floats is quantised. One that is FP8 is taken as it is, times its scale.
    The result has the type of `query`, or bf16 if that is FP8. It has no gradient.

    Args:
        window: The number of keys, its own among them, that a query sees under `is_causal`.
        softcap: Replace each score by `softcap * tanh(score / softcap)`, before any mask.
        lengths: The number of keys in use in each sequence. Under `is_causal`, the queries then
            belong to the last of those, as they do in decoding.
        query_scale: One number, or one for each head, that multiplies an FP8 `query`.
        key_scale: The same for `key`.
        value_scale: The same for `value`.
    """
    if dropout_p:
        raise ArgumentError("attention in FP8 has no dropout")
    if window is not None and not (is_causal and window > 0):
        raise ArgumentError("window must be positive, and needs is_causal")
    *batch, heads, rows, _ = _shape_of_scores(query, key, value, enable_gqa)
    shape = (*batch, heads, rows, value.shape[-1])[-max(query.dim(), key.dim(), value.dim()) :]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query = _in_four_dimensions(_padded(query).expand(*batch, heads, rows, -1), batch)
    key, value = (_in_four_dimensions(_padded(x), batch, expands=True) for x in (key, value))
    mask = None if attn_mask is None else _in_four_dimensions(attn_mask, batch)
    centre = None
    if key.dtype in FLOATS and lengths is None and not softcap and key.shape[2]:
        centre = key[:, :, :: max(1, key.shape[2] // _SAMPLED_KEYS)].mean(2).contiguous()
    scales = (x if x is None else x.flatten() for x in (query_scale, key_scale, value_scale))
    tensors = (
        query,
        key,
        value,
        *scales,
        mask,
        None if lengths is None else lengths.int().flatten(),
        centre,
    )
    options = float(scale), window and window - 1, 0 if is_causal else None, softcap
    stored = gradients.refusing(_OP, *tensors, *options)
    result = stored.flatten(2, 3).transpose(1, 2) if _is_by_token(query) else stored.flatten(1, 2)
    return result[..., : shape[-1]].reshape(shape)


def _shape_of_scores(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[int, ...]:
    """The scores' shape, with at least one dimension of batch before the heads."""
    given = f"query {text_of(query)}, key {text_of(key)} and value {text_of(value)}"
    if min(x.dim() for x in (query, key, value)) < 2:
        raise ArgumentError(f"{given} must each have two dimensions at least")
    q, k, v = ((1,) * (4 - x.dim()) + tuple(x.shape) for x in (query, key, value))
    can_share = k[-3] in (1, q[-3]) or (enable_gqa and k[-3] and q[-3] % k[-3] == 0)
    if q[-1] != k[-1] or k[-3:-1] != v[-3:-1] or not can_share:
        raise ArgumentError(f"{given} do not fit; fewer heads of keys need enable_gqa")
    if max(k[-1], v[-1]) > max(HEAD_SIZES):
        raise ArgumentError(f"{given} have heads of more than {max(HEAD_SIZES)} features")
    return *torch.broadcast_shapes(q[:-3], k[:-3], v[:-3]), *q[-3:-1], k[-2]


def _padded(x: Tensor) -> Tensor:
    lacking = min(size for size in HEAD_SIZES if size >= x.shape[-1]) - x.shape[-1]
    return functional.pad(as_bits(x), (0, lacking)).view(x.dtype) if lacking else x


def _in_four_dimensions(x: Tensor, batch: list[int], expands: bool = False) -> Tensor:
    """A tensor with its dimensions of batch joined. Unless it `expands`, it may be shared."""
    x = x[(None,) * (len(batch) + 3 - x.dim())]
    if expands or any(size != 1 for size in x.shape[:-3]):
        x = x.expand(*batch, -1, -1, -1)
    return x.flatten(0, -4)


def _is_by_token(x: Tensor) -> bool:
    """Whether a tensor is stored with its tokens before its heads."""
    return not x.is_contiguous() and x.transpose(1, 2).is_contiguous()


def _operand(
    name: str, x: Tensor, scale: Tensor | None, heads: dict[str, int], axes: str
) -> tuple[Any, ...]:
    """An operand, with views of its tensors. `axes` are those of its tokens and its features."""
    own, counts = "".join(heads), list(heads.values())
    if _is_by_token(x):
        view, order = x.transpose(1, 2).unflatten(2, counts), f"b{axes[0]}{own}{axes[1]}"
    else:
        view, order = x.unflatten(1, counts), f"b{own}{axes}"
    codes = TensorSpec(element(name, x.dtype, FLOATS | FP8), tuple(map(Dim, order)))
    if scale is None:
        return Operand(codes), view, None
    if x.dtype not in FP8 or len(scale) not in (1, x.shape[1]):
        raise ArgumentError(f"{name}_scale is for an FP8 {name}, and is one number or one a head")
    own, counts = (own, counts) if len(scale) > 1 else ("", [])
    spec = TensorSpec(element(f"{name}_scale", scale.dtype, FLOATS), tuple(map(Dim, own)))
    return Operand(codes, spec), view, scale.view(counts)


def _mask(mask: Tensor, sizes: dict[str, int]) -> tuple[TensorSpec, Tensor]:
    """A mask without the dimensions along which it is broadcast, and its spec."""
    whole = sizes["b"], sizes["h"] * sizes["q"], sizes["m"], sizes["n"]
    if any(size not in (1, wanted) for size, wanted in zip(mask.shape, whole, strict=True)):
        raise ArgumentError(f"attn_mask is {text_of(mask)}, but the scores are {whole}")
    varies = [
        size != 1 and stride != 0 for size, stride in zip(mask.shape, mask.stride(), strict=True)
    ]
    axes = "".join(names for names, kept in zip(("b", "hq", "m", "n"), varies, strict=True) if kept)
    view = mask[tuple(slice(None) if kept else 0 for kept in varies)].view([sizes[a] for a in axes])
    type = element("attn_mask", mask.dtype, FLOATS | {torch.bool: "i1"})
    return TensorSpec(type, tuple(map(Dim, axes))), view


def _describe(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> calls.Call:
    *scales, mask, lengths, centre, scale, before, after, softcap = rest
    (b, all_heads, m, d), (_, h, n, e) = query.shape, value.shape
    heads = {"h": h, "q": all_heads // h}
    operands, views, scale_views = zip(
        _operand("query", query, scales[0], heads, "md"),
        _operand("key", key, scales[1], {"h": h}, "nd"),
        _operand("value", value, scales[2], {"h": h}, "ne"),
        strict=True,
    )
    if lengths is not None and len(lengths) != b:
        raise ArgumentError(f"lengths has {len(lengths)} numbers, for {b} sequences")
    spec, mask = (None, None) if mask is None else _mask(mask, {"b": b, "m": m, "n": n, **heads})
    result = TensorSpec(
        FLOATS.get(query.dtype, "bf16"), (*operands[0].codes.indexing[:-1], Dim("e"))
    )
    flags = lengths is not None, centre is not None
    step = Attend(
        operands, (h, heads["q"], d, e), result, scale, (before, after), softcap, spec, *flags
    )
    inputs = [x for x in (*views, *scale_views, mask, lengths, centre) if x is not None]
    return calls.Call(Layer.of((m, n, None, b), step), inputs)


def _kernel(*arguments: Any) -> Tensor:
    return calls.run(_describe, arguments[:9], *arguments[9:])[0]


def _fake(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    (b, all_heads, m, _), heads = query.shape, key.shape[1]
    middle = (
        (m, heads, all_heads // heads) if _is_by_token(query) else (heads, all_heads // heads, m)
    )
    dtype = query.dtype if query.dtype in FLOATS else torch.bfloat16
    return query.new_empty((b, *middle, value.shape[-1]), dtype=dtype)


_OP = calls.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? query_scale, Tensor? key_scale,"
    " Tensor? value_scale, Tensor? mask, Tensor? lengths, Tensor? centre, float scale,"
    " int? before, int? after, float? softcap) -> Tensor",
    _kernel,
    _fake,
    _describe,
    tags=[torch.Tag.needs_exact_strides],
)
