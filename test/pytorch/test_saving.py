"""Quantising while `transformers` loads, and what `save_pretrained` then writes."""

import copy
import json

import pytest
import torch
from float_layers import assert_close, every_recipe
from test_architectures import outputs, tiny
from test_produced import PRODUCED, assert_same_state
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from fp8_iree import ArgumentError, LoadError
from fp8_iree.torch import (
    Linear,
    QuantizationConfig,
    Recipe,
    from_pretrained,
    quantization_report,
    quantize_model,
)
from fp8_iree.torch.nn.recipes import RECIPES

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")

#: Every recipe that compressed-tensors can describe, with blocks that divide a tiny model's sizes.
WRITABLE = {name: recipe for name, recipe in RECIPES.items() if name != "sparse"} | {
    "block": Recipe("e4m3", (32, 32), 32),
    "int4-weights": Recipe("u4", 32, zero_point=True),
    "int4-fp8": Recipe("s4", 32, "row", activation_format="e4m3"),
    "s8 with zero points": Recipe("s8", "row", zero_point=True),
    "u4 by tensor": Recipe("u4", "tensor"),
    "by layer": {"*.q_proj": "int8-weights", "*.down_proj": None, "*": "row"},
}


def as_compressed_tensors_loads(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


@pytest.mark.parametrize(
    "recipe", every_recipe("row", "int4-weights", "int8", "mxfp4", among=WRITABLE)
)
def test_compressed_tensors_reads_what_is_saved(device, tmp_path, recipe):
    model = quantize_model(tiny("llama"), WRITABLE[recipe], skip="lm_head")
    for name in quantization_report(model).converted if recipe == "nvfp4" else ():
        model.get_submodule(name).input_scale = torch.tensor(2.0**-9)
    model.to(device).save_pretrained(tmp_path)
    exact = outputs(model, device).cpu()
    assert_close(outputs(from_pretrained(tmp_path, device=device), device), exact, 1e-5)
    # That library rounds NVFP4's weights to bf16, which moves some activations to the next code.
    tolerance = 0.1 if "nvfp4" in recipe or device.type != "cpu" else 1e-3
    assert_close(outputs(as_compressed_tensors_loads(tmp_path), "cpu"), exact, tolerance)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_compressed_tensors_reads_saved_experts(device, tmp_path, architecture):
    model = quantize_model(tiny(architecture), Recipe("s4", 32), skip="lm_head")
    model.save_pretrained(tmp_path)
    assert_same_state(model, from_pretrained(tmp_path))
    exact = outputs(as_compressed_tensors_loads(tmp_path), "cpu")
    assert_close(outputs(model.to(device), device), exact, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "recipe", "reason"),
    [
        ("gpt2", "row", "it is a Conv1D"),
        ("gpt_oss", "row", "no linear layer for each expert"),
        ("llama", "sparse", "it has the recipe"),
        ("llama", "nvfp4", "no stored scale"),
        ("llama", "int4-weights", "not whole groups of 128"),
    ],
)
def test_what_only_we_can_read_is_refused_by_transformers(tmp_path, architecture, recipe, reason):
    model = quantize_model(tiny(architecture), recipe)
    with pytest.warns(RuntimeWarning, match=f"only fp8_iree will load .*{reason}"):
        model.save_pretrained(tmp_path)
    assert_same_state(model, from_pretrained(tmp_path))
    with pytest.raises(ValueError, match="format"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_around_a_quantised_one_is_not_taken_for_floats(tmp_path):
    model = tiny("llama")
    quantize_model(model.model)
    model.save_pretrained(tmp_path)
    assert_same_state(model, from_pretrained(tmp_path))
    assert_close(outputs(as_compressed_tensors_loads(tmp_path), "cpu"), outputs(model, "cpu"), 1e-3)


def test_a_model_whose_weights_are_floats_again_is_saved_as_such(tmp_path):
    model = quantize_model(tiny("llama"), {"lm_head": "row"})
    model.lm_head.weight = model.lm_head.weight.dequantize()
    model.save_pretrained(tmp_path)
    assert_same_state(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_quantised_head_is_not_tied_again(tmp_path):
    model = tiny("gemma")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    quantize_model(model).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert not config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    for each in (model, from_pretrained(tmp_path)):
        each.tie_weights()
        assert "lm_head" in quantization_report(each).converted


@pytest.mark.parametrize("architecture", ["gemma", "gpt2", "gpt_oss", "mixtral"])
def test_quantising_while_loading_gives_what_quantize_model_gives(tmp_path, architecture):
    model, recipes = tiny(architecture), {"*.1.mlp": None, "*": "mxfp4-weights"}
    model.save_pretrained(tmp_path)
    config = QuantizationConfig(recipes)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert_same_state(quantize_model(copy.deepcopy(model), recipes, skip="lm_head"), loaded)
    assert str(quantization_report(loaded)).startswith("quantised")


def test_a_layer_that_the_checkpoint_lacks_stays_float(tmp_path):
    tiny("distilbert").save_pretrained(tmp_path)
    options = {"quantization_config": QuantizationConfig()}
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    assert list(quantization_report(model).left) == ["pre_classifier", "classifier"]
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(model, from_pretrained(tmp_path / "saved"))


def test_codes_and_unknown_recipes_are_refused_while_loading(tmp_path):
    load = AutoModelForCausalLM.from_pretrained
    with pytest.raises(LoadError, match="is quantised already"):
        load(PRODUCED / "modelopt-fp8", quantization_config=QuantizationConfig())
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match="unknown recipe"):
        load(tmp_path, quantization_config=QuantizationConfig("int3"))


@pytest.mark.parametrize("way", ["block", "layer"])
def test_a_model_saves_a_part_that_was_quantised_alone(tmp_path, way):
    model = tiny("llama")
    mlp = model.model.layers[0].mlp
    if way == "block":
        quantize_model(mlp, "fp8-weights")
    else:
        mlp.up_proj = Linear.from_float(mlp.up_proj, "fp8-weights")
    model.save_pretrained(tmp_path)
    loaded = as_compressed_tensors_loads(tmp_path).model.layers[0].mlp.up_proj
    assert_close(loaded.weight, mlp.up_proj.weight.dequantize(), 1e-2)


def test_the_scales_of_a_kv_cache_are_saved(tmp_path):
    from_pretrained(PRODUCED / "ct-fp8-static").save_pretrained(tmp_path)
    theirs, theirs_again = (
        AutoModelForCausalLM.from_pretrained(folder).model.layers[0].self_attn
        for folder in (PRODUCED / "ct-fp8-static", tmp_path)
    )
    ours = from_pretrained(tmp_path).model.layers[0].self_attn
    assert theirs.k_scale == theirs_again.k_scale == ours.fp8_key_scale
    assert theirs.v_scale == theirs_again.v_scale == ours.fp8_value_scale


def test_a_float_model_that_shares_a_configuration_is_saved_as_it_is(tmp_path):
    config = tiny("gemma").config
    floats, other = (AutoModelForCausalLM.from_config(config).eval() for _ in range(2))
    quantize_model(other, "fp8-weights").save_pretrained(tmp_path / "other")
    floats.save_pretrained(tmp_path / "floats")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert torch.equal(outputs(loaded, "cpu"), outputs(floats, "cpu"))
