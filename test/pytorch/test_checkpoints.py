"""`load_safetensors`, and state dicts that were saved before."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from float_layers import BF16, K, N, assert_close, expected, float_layer, rounded, uneven
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import fp8_iree
from fp8_iree import LoadError
from fp8_iree.torch import Linear, Recipe, load_safetensors, quantize_model
from fp8_iree.torch.dtypes import from_numpy
from fp8_iree.torch.nn.recipes import RECIPES


def checkpoint(linear, block, name="weight_scale"):
    stored = fp8_iree.quantize(linear.weight.detach().float().numpy(), "e4m3", block)
    tensors = {"weight": from_numpy(stored.data), name: from_numpy(stored.scale)}
    return {f"0.{name}": each for name, each in (tensors | {"bias": linear.bias.data}).items()}


@pytest.mark.parametrize(
    ("recipe", "name"), [("row", "weight_scale"), ("block", "weight_scale_inv")]
)
def test_an_fp8_checkpoint(device, tmp_path, recipe, name):
    linear, x = float_layer(), uneven(5, K)
    save_file(checkpoint(linear, RECIPES[recipe].block, name), tmp_path / "1.safetensors")
    save_file({"1.weight": torch.full((N,), 2.0)}, tmp_path / "2.safetensors")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(K, N), nn.RMSNorm(N)).to(BF16)
    model = load_safetensors(model, tmp_path).to(device)
    assert_close(model[0](x.to(device)), expected(linear, RECIPES[recipe], x))
    assert model[1].weight.dtype == BF16 and (model[1].weight == 2).all()


def test_a_stored_input_scale_saturates(device, tmp_path):
    linear, x, path = float_layer(), uneven(5, K), tmp_path / "model.safetensors"
    save_file(checkpoint(linear, "tensor") | {"0.input_scale": torch.tensor([0.001])}, path)
    model = load_safetensors(nn.Sequential(float_layer()).to(device), path)
    clipped = rounded(x, scale=0.001)
    assert clipped.max() < x.max() / 2
    assert_close(model(x.to(device)), expected(linear, Recipe("e4m3", "tensor"), clipped))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight_scale": None}, "has no weight_scale"),
        ({"0.weight_scale": torch.ones(7, 3)}, r"shape \(7, 3\)"),
        ({"0.weight_scale": torch.full((N, 2), 127, dtype=torch.uint8)}, "store E8M0 scales as"),
        ({"0.bias": torch.ones(N, dtype=torch.int16)}, r"of torch\.int16"),
        ({"0.weight_zero_point": torch.ones(N, 1)}, r"no place for 0\.weight_zero_point"),
        ({"0.weight_scale_inv": torch.ones(N, 1)}, r"no place for 0\.weight_scale_inv"),
        ({"0.weight": torch.ones(N, K)}, r"no place for 0\.weight_scale"),
        ({"0.pre_quant_scale": torch.ones(K)}, r"no place for 0\.pre_quant_scale"),
        ({"1.weight": torch.ones(N)}, r"no place for 1\.weight"),
        ({"0.bias": torch.full([N], 3.4e38)}, "values that torch.bfloat16 cannot hold"),
        ({"0.recipe:format=e4m3,shuffled": torch.empty(0)}, "not one that this release can read"),
        ({"0.bias": None}, r"no tensor 0\.bias"),
        ({"0.input_scale": torch.ones(2)}, r"0\.input_scale is \(2,\)"),
        ({"0.weight": torch.ones(N, K, dtype=torch.int8)}, r"of torch\.int8"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, changes, message):
    tensors = checkpoint(float_layer(), "row") | changes
    path = tmp_path / "model.safetensors"
    save_file({name: each for name, each in tensors.items() if each is not None}, path)
    model = nn.Sequential(layer := float_layer())
    before = layer.weight.clone()
    with pytest.raises(LoadError, match=message):
        load_safetensors(model, path)
    assert type(layer) is nn.Linear and torch.equal(layer.weight, before)


def test_a_bias_that_the_layer_lacks_is_an_error(tmp_path):
    save_file(checkpoint(float_layer(), "row"), tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=r"no place for 0\.bias"):
        load_safetensors(nn.Sequential(float_layer(bias=False)), tmp_path)
    model = load_safetensors(nn.Sequential(float_layer(bias=False)), tmp_path, ignore="*.bias")
    assert isinstance(model[0], Linear)


def test_tensors_that_cannot_change_the_result_are_passed_over(tmp_path):
    extras = {"0.k_scale": torch.ones(1), "0.weight_zero_point": torch.zeros(N, 1)}
    extras["vision.weight"] = torch.ones(3)
    save_file(checkpoint(float_layer(), "row") | extras, tmp_path / "model.safetensors")
    with pytest.warns(RuntimeWarning, match=r"no place for 1 tensors .* vision\.weight"):
        load_safetensors(nn.Sequential(float_layer()), tmp_path)


def tied_model():
    model = nn.Sequential(nn.Embedding(N, K, dtype=BF16), float_layer(bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_tensors_must_agree(tmp_path):
    path, table = tmp_path / "model.safetensors", uneven(N, K)
    save_file({"0.weight": table, "1.weight": -table}, path)
    with pytest.raises(LoadError, match=r"0\.weight and 1\.weight differ"):
        load_safetensors(tied_model(), path)
    save_file({"0.weight": table}, path)
    with torch.device("meta"):
        model = tied_model()
    load_safetensors(model, path)
    assert torch.equal(model[1].weight, table)
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
@pytest.mark.parametrize("records_recipes", [True, False])
def test_shared_codes_are_stored_and_loaded_once(tmp_path, built_on, records_recipes):
    def build():
        first, second = float_layer(), float_layer()
        second.weight = first.weight
        return nn.ModuleList([first, second, first])

    saved, path = quantize_model(build()), tmp_path / "model.safetensors"
    save_model(saved, path)
    if not records_recipes:
        stored = {k: v.clone() for k, v in load_file(path).items() if ".recipe:" not in k}
        save_file(stored, path)
    with torch.device(built_on):
        model = build()
    load_safetensors(model, path)
    assert model[1].weight is model[0].weight and torch.equal(model[1].bias, saved[1].bias)
    assert torch.equal(model[1].weight.dequantize(), saved[1].weight.dequantize())


def test_a_meta_buffer_that_no_checkpoint_holds_is_an_error(tmp_path):
    save_file(checkpoint(float_layer(), "row"), tmp_path / "model.safetensors")
    model = nn.Sequential(float_layer())
    model[0].register_buffer("positions", torch.arange(4), persistent=False)
    with pytest.raises(LoadError, match=r"the buffer 0\.positions is on the meta device"):
        load_safetensors(model.to("meta"), tmp_path)
    assert type(model[0]) is nn.Linear


def test_an_index_names_the_files_of_a_checkpoint(tmp_path):
    tensors, index = checkpoint(float_layer(), "row"), tmp_path / "model.safetensors.index.json"
    shards = {key: f"shard-{number}.safetensors" for number, key in enumerate(tensors)}
    (tmp_path / "blobs").mkdir()
    for key, name in shards.items():
        save_file({key: tensors[key]}, tmp_path / "blobs" / key)
        (tmp_path / name).symlink_to(tmp_path / "blobs" / key)
    index.write_text(json.dumps({"weight_map": shards}))
    save_file(checkpoint(float_layer(), "row"), tmp_path / "older.safetensors")
    (tmp_path / "._shard-0.safetensors").write_bytes(bytes(64))
    for path in (tmp_path, index):
        (layer,) = load_safetensors(nn.Sequential(float_layer()), path)
        assert torch.equal(layer.weight_codes.float(), tensors["0.weight"].float())
    (tmp_path / shards["0.bias"]).unlink()
    with pytest.raises(LoadError, match=f"lists {shards['0.bias']}, which is not in its folder"):
        load_safetensors(nn.Sequential(float_layer()), tmp_path)


def test_other_files_in_the_folder_add_only_what_fits_the_model(tmp_path):
    save_file(checkpoint(float_layer(), "tensor"), tmp_path / "model.safetensors")
    others = {"0.input_scale": torch.tensor(0.5), "logits": torch.ones(3)}
    save_file(others, tmp_path / "calibration.safetensors")
    with pytest.warns(RuntimeWarning, match="no place for 1 tensors .* logits"):
        assert load_safetensors(nn.Sequential(float_layer()), tmp_path)[0].input_scale == 0.5


def test_a_git_lfs_pointer_is_named(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    (tmp_path / "model.safetensors").write_text(pointer)
    with pytest.raises(LoadError, match="is a Git LFS pointer"):
        load_safetensors(nn.Sequential(float_layer()), tmp_path)


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    path, tensors = tmp_path / "model.safetensors", checkpoint(float_layer(), "row")
    save_file(tensors, path)
    model = load_safetensors(nn.Sequential(float_layer()).to("meta"), path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    for name, tensor in tensors.items():
        assert torch.equal(model.state_dict()[name].float().flatten(), tensor.float().flatten())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_saved_model_comes_back_with_its_recipe(tmp_path, recipe):
    saved = quantize_model(nn.Sequential(float_layer()), recipe)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    (layer,) = load_safetensors(nn.Sequential(float_layer()), tmp_path)
    assert layer.recipe.text == RECIPES[recipe].text
    assert torch.equal(layer.weight.dequantize(), saved[0].weight.dequantize())
    other = quantize_model(nn.Sequential(float_layer()), Recipe("e4m3", "row", "tensor"))
    with pytest.raises(LoadError, match="has the recipe"):
        load_safetensors(other, tmp_path)


def compressed_tensors(inputs=None, **fields):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs and weights | inputs,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}} | fields


@pytest.mark.parametrize(
    ("block", "stated", "outcome"),
    [
        ("row", compressed_tensors(), "format=e4m3,block=row"),
        (
            "row",
            compressed_tensors({"strategy": "tensor", "dynamic": True}),
            "format=e4m3,block=row,activations=tensor",
        ),
        (
            (96, 160),
            {"quant_method": "fp8", "weight_block_size": [96, 160]},
            "format=e4m3,block=96x160,activations=160",
        ),
        (
            "row",
            compressed_tensors({"strategy": "tensor", "dynamic": False}),
            "input_scale is missing",
        ),
        ("row", compressed_tensors(transform_config={"config_groups": {}}), "a transform_config"),
        ("row", compressed_tensors(config_groups=3), "malformed field"),
        ("row", compressed_tensors(format="marlin-24"), "the format 'marlin-24'"),
        ("row", compressed_tensors(shuffled=True), "the field 'shuffled'"),
        ("row", compressed_tensors(ignore=["re:0"]), "gives it no scheme"),
        ("row", compressed_tensors({"symmetric": False, "type": "int"}), "asymmetric input"),
        ("row", compressed_tensors({"type": "int", "num_bits": 3}), "the scheme"),
        ("row", {"quant_method": "gptq", "bits": 4}, "the quant_method 'gptq'"),
        ("row", {"quant_method": "awq", "bits": 4}, "the quant_method 'awq'"),
        ("row", {"quant_method": "fp8", "expert_dtype": "fp4"}, "the expert_dtype 'fp4'"),
        ("row", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "the quant_algo 'W4A8"),
        (
            "row",
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"0": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}},
            },
            "format=e4m3,block=row,activations=row",
        ),
        ("row", {"quant_method": "quark"}, "the quant_method 'quark'"),
        (
            "row",
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            r"block=128x128,activations=128 needs \(2, 2\)",
        ),
    ],
)
def test_the_configuration_beside_a_checkpoint_is_followed(tmp_path, block, stated, outcome):
    save_file(checkpoint(float_layer(), block), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stated}), "utf-8-sig")
    load = partial(load_safetensors, nn.Sequential(float_layer()), tmp_path)
    if outcome.startswith("format="):
        assert load()[0].recipe.text == outcome
    else:
        with pytest.raises(LoadError, match=outcome):
            load()


def test_fbgemm_saturates_inputs_beyond_its_bound(device, tmp_path):
    linear, x = float_layer(), uneven(5, K)
    save_file(checkpoint(linear, "row"), tmp_path / "model.safetensors")
    stated = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 0.5}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stated}))
    (layer,) = load_safetensors(nn.Sequential(float_layer()), tmp_path).to(device)
    assert Recipe.parse(layer.recipe.text) == layer.recipe
    assert_close(layer(x.to(device)), expected(linear, RECIPES["row"], x.clamp(-0.5, 0.5)))


def test_a_quantised_layer_must_agree_with_the_configuration(tmp_path):
    tensors = checkpoint(float_layer(), "row", "weight_scale_inv")
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"text_config": {"quantization_config": compressed_tensors()}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match="is configured as format=e4m3,block=row, not"):
        load_safetensors(quantize_model(nn.Sequential(float_layer()), "row"), tmp_path)
    model = load_safetensors(quantize_model(nn.Sequential(float_layer()), "fp8-weights"), tmp_path)
    assert torch.equal(model[0].weight_scale.flatten(), tensors["0.weight_scale_inv"])


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
@pytest.mark.parametrize("route", ["whole", "key by key", "file"])
@pytest.mark.parametrize(
    "recipe", ["tensor", "row", "block", *(name for name in RECIPES if name.endswith("-weights"))]
)
def test_a_state_dict_that_records_no_recipe_loads(tmp_path, recipe, route):
    """Version 0.1.0 saved this file, from a model whose head was tied and was quantised too."""
    stored = load_file(Path(__file__).parents[1] / "released" / "state_dicts.safetensors")
    state = {
        k.removeprefix(f"{recipe}/"): v for k, v in stored.items() if k.startswith(f"{recipe}/")
    }
    model = nn.Sequential(nn.Embedding(4, 32), nn.Linear(32, 32), nn.Linear(32, 4, bias=False))
    model[2].weight = model[0].weight
    quantize_model(model, recipe)
    if route == "whole":
        model.load_state_dict(state)
    elif route == "key by key":
        for key in sorted(state):
            model.load_state_dict({key: state[key]}, strict=False)
    else:
        save_file(state, tmp_path / "model.safetensors")
        load_safetensors(model, tmp_path)
    assert model[2].recipe == RECIPES[recipe]
    assert {key for key in model.state_dict() if ".recipe:" not in key} == state.keys()
    for key, tensor in state.items():
        assert torch.equal(model.state_dict()[key].float(), tensor.float())
