"""Models of `transformers` that attend or cache in ways of their own: each is right, or refused."""

import pytest
import torch
import transformers
from test_architectures import tiny

import fp8_iree.torch as fp8
from fp8_iree import ArgumentError

TOKENS = torch.arange(3, 27)[None]
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}


def built(kind, **fields):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    return transformers.AutoModelForCausalLM.from_config(config)


def test_layers_that_share_keys_stay_causal_when_queries_are_dropped():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "global_head_dim": 16}
    inputs = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    model = built("gemma4_text", num_kv_shared_layers=2, **SMALL | layers | heads | inputs).eval()
    exact = model(TOKENS, logits_to_keep=4).logits
    torch.testing.assert_close(fp8.use_attention(model)(TOKENS, logits_to_keep=4).logits, exact)


def test_block_sparse_attention_is_refused():
    layers = {"layer_types": ["minimax_m3_sparse"], "mlp_layer_types": ["dense"]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "rotary_dim": 8}
    index = {
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    }
    model = built("minimax_m3_vl_text", num_hidden_layers=1, **SMALL | layers | heads | index)
    with pytest.raises(ArgumentError, match="a choice of blocks"):
        fp8.use_attention(model)(TOKENS)


def test_a_cache_of_latent_vectors_is_refused():
    with pytest.raises(ArgumentError, match="caches latent vectors"):
        fp8.KVCache(fp8.use_attention(tiny("deepseek_v3")))


def test_a_decoder_with_a_window_under_another_name_is_refused():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_heads": 2, "num_layers": 2}
    model = built("gpt_neo", window_size=8, attention_types=[[["global", "local"], 1]], **sizes)
    with pytest.raises(ArgumentError, match="must attend to all 32"):
        fp8.export_decoder(model, 32, 4)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("deepseek_v3", "not a vector for each head"), ("bloom", "cannot export BloomForCausalLM")],
)
def test_a_decoder_that_cannot_be_exported_says_so(architecture, message):
    with pytest.raises(ArgumentError, match=message):
        fp8.export_decoder(tiny(architecture), 16, 4)


def test_a_decoder_in_training_that_gives_all_its_logits_is_exported_for_inference():
    forward = (model := tiny("gpt2").train()).forward
    model.forward = lambda logits_to_keep=0, **named: forward(**named)
    prefill = fp8.export_decoder(model, 16, 6)["prefill"].module()
    assert model.training
    logits = prefill(TOKENS[0, :6], torch.tensor(0), torch.tensor(4))
    torch.testing.assert_close(logits, model.eval()(input_ids=TOKENS[:, :6]).logits[0, 4])
