"""Tiny random models of `transformers`, quantised, against twins whose weights are dequantised."""

import copy
from functools import partial

import pytest
import torch
import transformers
from float_layers import assert_close, rounded
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fp8_iree.torch import load_safetensors, quantization_report, quantize_model
from fp8_iree.torch.nn.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")

WIDTH = 64
#: A configuration gets those of these fields that it has. Few sizes mean few kernels to compile.
FIELDS = {
    WIDTH: "vocab_size hidden_size d_model n_embd dim embedding_size intermediate_size d_ff ffn_dim"
    " hidden_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size q_lora_rank"
    " shared_expert_intermediate_size word_embed_proj_dim max_position_embeddings d_inner"
    " ffn_hidden_size expert_ffn_hidden_size pooler_output_size pooler_hidden_size",
    32: "head_dim d_kv v_head_dim kv_lora_rank image_size d_head",
    16: "patch_size qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts zero_expert_num",
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads"
    " decoder_attention_heads num_hidden_layers num_layers n_layer n_layers encoder_layers"
    " decoder_layers num_decoder_layers num_experts_per_tok moe_topk",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
OVERRIDES = {
    "codegen": {"n_head": 4},
    "deepseek_v3": {"head_dim": 16},
    "longcat_flash": {"head_dim": 16, "num_layers": 1},
    "whisper": {"max_source_positions": 8, "num_mel_bins": 8},
}
DECODERS = (
    "bloom codegen cohere deepseek_v3 gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gpt_oss"
    " gptj granite llama longcat_flash mamba mistral mixtral olmo2 openai-gpt opt phi phi3 qwen2"
    " qwen2_moe qwen3 qwen3_moe stablelm starcoder2"
)
ENCODERS = "albert bert deberta-v2 distilbert electra modernbert roberta"
SEQUENCE_TO_SEQUENCE = "bart mt5 t5 whisper"
VISION = "clip_vision_model dinov2 siglip_vision_model vit"
ARCHITECTURES = f"{DECODERS} {ENCODERS} {SEQUENCE_TO_SEQUENCE} {VISION}".split()
#: A default run quantises the activations of these too.
USUAL = "bert", "gpt2", "llama", "mixtral", "t5", "vit"


def tiny(architecture):
    known = AutoConfig.for_model(architecture).to_dict()
    fields = {
        name: size for size, names in FIELDS.items() for name in names.split() if name in known
    }
    config = AutoConfig.for_model(architecture, **fields | OVERRIDES.get(architecture, {}))
    kind = AutoModelForCausalLM if architecture in DECODERS.split() else AutoModel
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # which starts as zeros
            parameter.data.normal_(std=0.02)
    return model


def outputs(model, device):
    architecture, generator = model.config.model_type, torch.Generator().manual_seed(1)
    tokens = torch.randint(2, WIDTH, (2, 7), generator=generator)
    inputs = {"input_ids": tokens}
    if architecture in VISION.split():
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
    if architecture == "whisper":
        inputs = {"input_features": torch.randn(2, 8, 16, generator=generator)}
    if architecture in SEQUENCE_TO_SEQUENCE.split():
        inputs["decoder_input_ids"] = tokens
    return model(**{name: tensor.to(device) for name, tensor in inputs.items()})[0]


def dequantised(model, names, recipe):
    """A float twin of the model, in which numpy rounds these layers' weights and inputs."""
    twin = copy.deepcopy(model)
    for experts in {name.rpartition(".")[0] for name in names if ".experts." in name}:
        for name, stack in twin.get_submodule(experts).named_parameters():
            if not name.endswith("bias"):
                matrices = (
                    stack.data.mT if twin.get_submodule(experts).is_transposed else stack.data
                )
                matrices.copy_(rounded(matrices, recipe.format, recipe.block))
    for layer in (twin.get_submodule(name) for name in names if ".experts." not in name):
        is_k_by_n = isinstance(layer, transformers.Conv1D)
        weight = layer.weight.data.T if is_k_by_n else layer.weight.data
        weight.copy_(rounded(weight, recipe.format, recipe.block))
        if recipe.activations:
            layer.register_forward_pre_hook(lambda _, x: rounded(x[0], "e4m3", "row").to(x[0]))
    return twin


def follow(twin_layer, layer, inputs, output):
    """Check a layer against its twin on the same input, and go on with the twin's result.

    A tensor core's small error can move an activation to the next FP8 code, and a random T5
    multiplies that from layer to layer.
    """
    exact = twin_layer(*inputs)
    assert_close(output, exact.cpu(), 1e-3)
    return exact


# With "row", a parent that multiplies by a weight itself quantises an input that the twin does not.
@pytest.mark.parametrize(
    ("architecture", "recipe", "tolerance"),
    [(name, "fp8-weights", 2e-4) for name in ARCHITECTURES]
    + [
        pytest.param(name, "row", 0.02, marks=[pytest.mark.extended] * (name not in USUAL))
        for name in ARCHITECTURES
    ],
)
def test_only_the_rounding_changes(device, architecture, recipe, tolerance):
    model = tiny(architecture).to(device)

    def choose(name, _):  # the twin has no way to round its experts' inputs
        return "fp8-weights" if name.endswith("experts") else recipe

    quantised = quantize_model(copy.deepcopy(model), choose)
    report = quantization_report(quantised)
    assert report.converted and not any("skipped" in why for why in report.left.values())
    twin = dequantised(model, report.converted, RECIPES[recipe])
    for name in (name for name, own in report.converted.items() if own.activations):
        quantised.get_submodule(name).register_forward_hook(
            partial(follow, twin.get_submodule(name))
        )
    exact = outputs(twin, device).cpu()
    assert_close(outputs(quantised, device), exact, tolerance)
    assert (outputs(model, device).cpu() - exact).norm() > 2e-4 * exact.norm()


@pytest.mark.filterwarnings("ignore:only fp8_iree will load")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_saved_model_generates_the_same(device, tmp_path, architecture):
    saved = quantize_model(tiny(architecture), "fp8-weights")
    saved.save_pretrained(tmp_path)
    loaded = load_safetensors(tiny(architecture), tmp_path)
    assert str(quantization_report(loaded)) == str(quantization_report(saved))
    prompt, options = torch.tensor([[5, 9, 3]], device=device), {"max_new_tokens": 4}
    assert torch.equal(*(m.to(device).generate(prompt, **options) for m in (saved, loaded)))


@pytest.mark.parametrize("architecture", ["distilbert", "gemma2", "llama"])
def test_a_model_on_the_meta_device_gets_the_buffers_that_are_not_saved(
    device, tmp_path, architecture
):
    saved = quantize_model(tiny(architecture), "fp8-weights")
    saved.save_pretrained(tmp_path, max_shard_size="20KB")
    with torch.device("meta"):
        model = tiny(architecture)
    load_safetensors(model, tmp_path)
    assert torch.equal(*(outputs(m.to(device), device) for m in (saved, model)))


@pytest.mark.parametrize(("architecture", "adapted"), [("gpt2", "c_attn"), ("llama", "q_proj")])
def test_lora_gets_the_gradients_of_the_dequantised_model(device, architecture, adapted):
    peft, model = pytest.importorskip("peft"), tiny(architecture).to(device)
    quantised = quantize_model(copy.deepcopy(model), "fp8-weights")
    twin = dequantised(model, quantization_report(quantised).converted, RECIPES["fp8-weights"])
    gradients = []
    for base in (quantised, twin):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=[adapted], init_lora_weights=False, fan_in_fan_out=architecture == "gpt2"
        )
        tuned = peft.get_peft_model(base, config).eval()
        with torch.enable_grad():
            (before := outputs(tuned, device)).square().sum().backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])
        )
        assert_close(outputs(tuned.merge_and_unload(), device), before.cpu(), 0.05)
    assert_close(gradients[0], gradients[1].cpu(), 2e-4)
