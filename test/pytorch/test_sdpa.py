"""`scaled_dot_product_attention` against PyTorch's own, and in the models of `transformers`."""

import copy

import pytest
import torch
from float_layers import BF16, assert_close
from test_produced import PRODUCED
from torch.nn import functional as F

import fp8_iree.torch as fp8
from fp8_iree import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")

E4M3 = torch.float8_e4m3fn
#: What rounding normal queries, keys, values and probabilities to E4M3 costs.
ERROR = 0.07


def operands(device, batch, heads, tokens, size, by_token=False):
    """`heads` and `tokens` are those of the queries, and then of the keys."""

    def draw(count, length):
        x = torch.randn(batch, length, count, size, device=device).to(BF16).transpose(1, 2)
        return x if by_token else x.contiguous()

    return [draw(heads[min(i, 1)], tokens[min(i, 1)]) for i in range(3)]


def exactly(*tensors, **options):
    wide = (x.double() if x.is_floating_point() else x for x in tensors)
    return F.scaled_dot_product_attention(*wide, enable_gqa=True, **options)


@pytest.mark.parametrize(
    ("size", "by_token", "is_causal"),
    [(64, True, True), pytest.param(80, False, False, marks=pytest.mark.extended)],
)
def test_any_lengths_with_one_compile(device, size, by_token, is_causal):
    for batch, tokens in ((2, (70, 70)), (1, (2, 300)), (1, (150, 3))):
        given = operands(device, batch, (4, 2), tokens, size, by_token)
        result = fp8.scaled_dot_product_attention(*given, is_causal=is_causal, enable_gqa=True)
        assert result.dtype == BF16
        assert_close(result, exactly(*given, is_causal=is_causal), ERROR)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", [torch.bool, BF16])
def test_a_mask_that_is_broadcast(device, dtype):
    given = operands(device, 2, (2, 2), (40, 90), 64)
    mask = torch.randn(2, 1, 40, 90, device=device)
    mask = mask > 0 if dtype is torch.bool else mask.to(dtype)
    mask[0, 0, 3] = False if dtype is torch.bool else -torch.inf
    result = fp8.scaled_dot_product_attention(*given, mask, scale=0.1)
    assert_close(result, exactly(*given, mask, scale=0.1), ERROR)
    assert not result[0, :, 3].any()


def test_decoding_over_an_fp8_cache_that_holds_nans_past_its_lengths(device):
    query, *cache = operands(device, 3, (4, 2), (2, 1100), 64)
    lengths, scales = torch.tensor([1100, 0, 131], device=device), torch.rand(2, 2, device=device)
    cache = [x.to(E4M3) for x in cache]
    key, value = (x.double() * s[:, None, None] for x, s in zip(cache, scales, strict=True))
    own = lengths[:, None, None, None] - torch.tensor([[2], [1]], device=device)
    behind = own - torch.arange(1100, device=device)
    for x in cache:
        x.view(torch.uint8)[1], x.view(torch.uint8)[2, :, 131:] = 0x7F, 0x7F
    result = fp8.scaled_dot_product_attention(
        *(query, *cache),
        is_causal=True,
        window=900,
        enable_gqa=True,
        lengths=lengths,
        key_scale=scales[0],
        value_scale=scales[1],
    )
    assert_close(result, exactly(query, key, value, (behind >= 0) & (behind < 900)), ERROR)
    assert not result[1].any()


def test_keys_with_an_outlying_channel_lose_nothing(device):
    query, key, value = operands(device, 1, (4, 2), (70, 70), 64, by_token=True)
    key[..., 5] += 100
    result = fp8.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    assert_close(result, exactly(query, key, value, is_causal=True), ERROR)


@pytest.mark.hardware
@pytest.mark.parametrize("rows", [1, 200])
def test_the_error_does_not_grow_over_131072_keys(device, rows):
    """With values of one sign, a narrow accumulator would lose most of the sum."""
    query, key, value = (x.to(E4M3) for x in operands(device, 1, (1, 1), (rows, 131072), 128))
    value = value.float().abs().to(E4M3)
    result = fp8.scaled_dot_product_attention(query, key, value)
    assert_close(result, exactly(query, key, value), 4e-3)
    assert torch.equal(result, fp8.scaled_dot_product_attention(query, key, value))


@pytest.mark.hardware
@pytest.mark.parametrize("size", [64, 128, 256])
def test_many_tiles_under_torch_compile(device, size):
    given = operands(device, 2, (24, 8), (1500, 1500), size, by_token=True)
    compiled = torch.compile(fp8.scaled_dot_product_attention, fullgraph=True)
    result = compiled(*given, is_causal=True, enable_gqa=True)
    assert_close(result, exactly(*given, is_causal=True), ERROR)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "need enable_gqa"),
        ({"enable_gqa": True, "dropout_p": 0.1}, "no dropout"),
        ({"enable_gqa": True, "window": 4}, "needs is_causal"),
        ({"enable_gqa": True, "key_scale": torch.ones(())}, "is for an FP8 key"),
        ({"enable_gqa": True, "attn_mask": torch.ones(3, 7)}, "but the scores are"),
        ({"enable_gqa": True, "lengths": torch.ones(2)}, "2 numbers, for 1 sequences"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        fp8.scaled_dot_product_attention(*operands("cpu", 1, (4, 2), (3, 5), 64), **options)


def test_a_model_generates_over_a_cache_with_its_checkpoints_scales(device):
    plain = fp8.from_pretrained(PRODUCED / "ct-fp8-static", device=device)
    model = fp8.use_attention(copy.deepcopy(plain))
    tokens, cache = (
        torch.randint(model.config.vocab_size, (1, 9), device=device),
        fp8.KVCache(model),
    )
    first = model(tokens[:, :8], past_key_values=cache).logits
    logits = torch.cat([first, model(tokens[:, 8:], past_key_values=cache).logits], 1)
    whole = plain(tokens)
    assert_close(logits, whole.logits, 0.15)
    codes, scale = cache.layers[0].keys, model.model.layers[0].self_attn.fp8_key_scale
    assert codes.dtype == E4M3 and scale < 0.1
    assert_close(codes.float() * scale, whole.past_key_values.layers[0].keys, 0.05)
