"""The `onnx` package's node tests. Each must be right, or be refused with a `CompileError`.

By default, the cases of quantisation, casts and integers run, and must all be right. They are
compiled a few dozen to a model. `--all-imports` runs every case alone.
"""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from frameworks import difference, run
from onnx import compose, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import fp8_iree

GROUPS = {
    "quantisation": r"quantizelinear|qlinear|integer$|convinteger",
    "casts": r"test_cast(like)?_",
    "integers": r"_u?int(8|16|32|64)|bitshift|bitwise",
}
#: Types that IREE has no arithmetic for, and operators that it lacks.
NOT_BY_DEFAULT = (
    r"(?i)expanded|double|float64|string|mean_integer|cumsum|cumprod|groupedmatmul|pack"
    r"|bitcast_bool"
)


@functools.cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        wanted = metafunc.config.getoption("--all-imports")
        metafunc.parametrize("name", sorted(node_tests()) if wanted else ["every case"])


def arrays(values):
    """A case's inputs or outputs. Integers of under eight bits are passed in a byte each."""
    converted = []
    for value in values:
        array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        narrow = re.fullmatch(r"(u?int)[24]", str(getattr(array, "dtype", "")))
        converted.append(array.astype(f"{narrow[1]}8") if narrow else array)
    return converted


def failures(cases, model):
    """How the results of `model`, which computes all of `cases`, differ from theirs."""
    inputs = [array for case in cases for array in arrays(case.data_sets[0][0])]
    results = iter(run(model, *inputs))
    found = [
        (case.name, difference(next(results), expected, case.rtol, max(case.atol, 1e-6)))
        for case in cases
        for expected in arrays(case.data_sets[0][1])
    ]
    return [(name, text) for name, text in found if text]


def merged(cases):
    """One model that holds the graphs of cases of one opset side by side."""
    graph = onnx.GraphProto(name="main")
    for case in cases:
        part = compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        for field in "node", "input", "output", "initializer":
            getattr(graph, field).extend(getattr(part, field))
    return helper.make_model(graph, opset_imports=cases[0].model.opset_import)


def group_of(name):
    if not re.search(NOT_BY_DEFAULT, name):
        return next((group for group, pattern in GROUPS.items() if re.search(pattern, name)), None)
    return None


@pytest.mark.xdist_group("onnx_nodes")
@pytest.mark.parametrize(
    "group", ["quantisation", "casts", pytest.param("integers", marks=pytest.mark.all_imports)]
)
def test_a_group_of_cases_is_right(group):
    by_opset = defaultdict(list)
    for name, case in node_tests().items():
        if group_of(name) == group:
            by_opset[str(case.model.opset_import)].append(case)
    assert sum(map(len, by_opset.values())) > 30
    assert not [text for cases in by_opset.values() for text in failures(cases, merged(cases))]


@pytest.mark.all_imports
def test_a_case_is_right_or_refused(name):
    case = node_tests()[name]
    operators = {node.op_type for node in case.model.graph.node}
    if "Bernoulli" in operators or "RandomUniformLike" in operators:
        pytest.skip("its result is random")
    try:
        with np.errstate(all="ignore"):
            assert not failures([case], case.model)
    except fp8_iree.CompileError as error:
        pytest.xfail(f"refused: {error}")
    except fp8_iree.ArgumentError as error:
        assert "unimplemented: score_threshold" in str(error)
        pytest.xfail(f"refused by the call: {error}")
