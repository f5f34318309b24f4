"""Whatever the parsers are given, they give a result or one of our errors, and soon."""

import copy
import json
import shutil
from contextlib import suppress
from dataclasses import fields
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies

import fp8_iree
from compiler_plugin import driver, errors, launch_plan
from compiler_plugin.layers import Layer, Matmul
from compiler_plugin.options import Options
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import CHOICES, KernelConfig
from compiler_plugin.targets import find_target
from fp8_iree.compiler.layers import layer_source
from fp8_iree.runtime.signature import Signature
from fp8_iree.runtime.streams.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore")
PRODUCED = Path(__file__).parents[1] / "pytorch" / "produced"
SOURCE = layer_source(Layer.of((None, 256, 512), Matmul.of("block")))

SIZES = strategies.sampled_from(
    [0, 1, 2, 3, 4, 8, 16, 24, 32, 64, 128, 192, 256, 512, 999999, 2**70]
)
JSON = strategies.recursive(
    SIZES | strategies.sampled_from([None, True, -1, 0.5, float("inf"), "", "x", "re:(", "group"]),
    lambda inner: strategies.lists(inner) | strategies.dictionaries(strategies.text("ab"), inner),
    max_leaves=3,
)


def fuzzed(examples):
    """Hypothesis's profile `thorough` takes twenty times as many examples, and new ones."""
    factor = 1 if settings.default.derandomize else 20
    return settings(
        max_examples=examples * factor, deadline=None, suppress_health_check=HealthCheck
    )


def paths(node):
    """The path to each value within a JSON document."""
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield (key,)
        if isinstance(value, dict | list):
            yield from ((key, *rest) for rest in paths(value))


def damaged(data, document):
    """The document with one value removed, or replaced by any JSON or by another of its values."""
    document = copy.deepcopy(document)
    places = strategies.sampled_from(list(paths(document)))
    *above, key = data.draw(places)
    others = places.map(lambda path: copy.deepcopy(reduce(getitem, path, document)))
    value, parent = (
        data.draw(JSON | others | strategies.just(...)),
        reduce(getitem, above, document),
    )
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    return document


@cache
def planner(target):
    options = Options(find_target(target))
    (problem,) = driver.problems(SOURCE, "layer", options)
    return selection.planner_for(problem, options.target)


@fuzzed(300)
@given(strategies.data(), strategies.sampled_from(["sm_90a", "sm_100a", "sm_89", "gfx950"]))
def test_a_kernel_configuration(data, target):
    legal = data.draw(strategies.sampled_from(selection.legal_configs(planner(target))))
    names = strategies.sampled_from([field.name for field in fields(KernelConfig)])
    words = strategies.sampled_from(["true", "false", "²", "9" * 5000, *sum(CHOICES.values(), ())])
    changes = data.draw(
        strategies.dictionaries(names, SIZES | words | strategies.text(), max_size=3)
    )
    with suppress(errors.CompileError):
        config = KernelConfig.parse(
            ",".join([str(legal), *map("{0[0]}={0[1]}".format, changes.items())])
        )
        assert KernelConfig.parse(str(config)) == config
        if not selection.why_illegal(planner(target), config):
            assert selection.predicted_time(planner(target), config) > 0


@cache
def stored_plan():
    return launch_plan.build(SOURCE, "layer", Options(find_target("sm_89")))


@fuzzed(300)
@given(strategies.data())
def test_a_launch_plan(data):
    shapes = [(5, 512), (256, 512), (5, 4), (2, 4)], [(5, 256)]
    assert Plan(json.dumps(stored_plan())).schedule(*shapes).commands
    with suppress(fp8_iree.Error):
        Plan(json.dumps(damaged(data, stored_plan()))).schedule(*shapes)


@fuzzed(300)
@given(strategies.data())
def test_a_reflection_record(data):
    record = damaged(data, json.loads(stored_plan()["record"]))
    with suppress(fp8_iree.Error):
        signature = Signature.parse("main", json.dumps(record))
        assert str(signature).startswith("main(")
        signature.warn_of_slow_paths()
        assert all(type.dtype.itemsize for type in signature.arguments + signature.results)


CHECKPOINTS = "ct-mixed", "ct-w4a16-zero-points", "ct-nvfp4", "hf-fp8", "modelopt-fp8-block"


@fuzzed(60)
@given(data=strategies.data(), name=strategies.sampled_from(CHECKPOINTS))
def test_a_checkpoints_configuration(tmp_path, data, name):
    from fp8_iree.torch import from_pretrained

    folder = shutil.copytree(PRODUCED / name, tmp_path / name, dirs_exist_ok=True)
    for file in folder.glob("*config.json"):
        config = json.loads(file.read_bytes())
        for key in config.keys() & {"quantization_config", "quantization"}:
            file.write_text(json.dumps(config | damaged(data, {key: config[key]})))
    with suppress(fp8_iree.Error):
        assert from_pretrained(folder).model.layers
