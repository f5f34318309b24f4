"""Whole ONNX models: their files, their signatures, their dynamic sizes and their errors."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from frameworks import declared, difference, mixed, onnx_model, run, run_onnx_runtime
from onnx import TensorProto, helper
from onnx.helper import make_node

import fp8_iree

X = np.arange(8, dtype=np.float32).reshape(2, 4)
W = np.arange(12, dtype=np.float32).reshape(4, 3)


def assert_agrees(model, inputs):
    results = run(model, *inputs.values())
    for result, expected in zip(results, run_onnx_runtime(model, inputs), strict=True):
        assert not difference(result, expected)


def save_layer(path, location):
    """A model of `X @ W` whose tensor names `location`. The caller puts `W`'s bytes there."""
    model = onnx_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, {"w": W})
    (weights,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(weights, location)
    weights.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


@pytest.fixture
def cache(tmp_path):
    """The folders of a Hugging Face cache, with a model among the blobs and a link to it."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/3f9a")
    return blobs, snapshot


def test_weights_are_found_through_a_link_beside_the_models_link(cache):
    blobs, snapshot = cache
    save_layer(blobs / "3f9a", "model.onnx_data")
    W.tofile(blobs / "c07e")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/c07e")
    np.testing.assert_array_equal(*run(snapshot / "model.onnx", X), X @ W)


@pytest.mark.parametrize("location", ["link", "../other", "../../other", "ABSOLUTE"])
def test_weights_outside_the_models_folder_are_refused(cache, tmp_path, location):
    blobs, snapshot = cache
    W.tofile(other := tmp_path / "other")
    (snapshot / "link").symlink_to(other)
    save_layer(blobs / "3f9a", location.replace("ABSOLUTE", str(other)))
    with pytest.raises(fp8_iree.CompileError, match="are outside its folder"):
        run(snapshot / "model.onnx", X)


@pytest.mark.parametrize("large", ["model.onnx", "weights"])
def test_a_model_over_the_limit_is_refused_unread(tmp_path, large):
    save_layer(tmp_path / "model.onnx", "weights")
    with (tmp_path / large).open("ab") as file:
        file.truncate(2**40)  # sparse, and more than could be read
    with pytest.raises(fp8_iree.CompileError, match="at most 2 GiB with all its weights"):
        run(tmp_path / "model.onnx", X)


def test_integer_arguments_keep_their_signs(tmp_path):
    inputs = {"a": np.int8([-56]), "b": np.uint8([200])}
    nodes = [make_node("Cast", [name], [name.upper()], to=TensorProto.INT32) for name in inputs]
    model = onnx_model(nodes, inputs, outputs="AB").SerializeToString()
    fp8_iree.compile(model, "cpu").save(tmp_path / "casts.vmfb")
    program = fp8_iree.load(tmp_path / "casts.vmfb")
    assert str(program.signature()).startswith("main(tensor<1xsi8>, tensor<1xui8>)")
    a, b = inputs.values()
    assert np.ravel(program(a, b)).tolist() == [-56, 200]
    for wrong in (b, b), (a, a), (a.view(ml_dtypes.float8_e4m3fn), b):
        with pytest.raises(fp8_iree.ArgumentError, match="but has dtype"):
            program(*wrong)


def test_a_dynamic_size_of_one_broadcasts():
    nodes = [
        make_node("Sub", ["a", "b"], ["difference"]),
        make_node("MatMul", ["a", "c"], ["product"]),
        make_node("Expand", ["a", "sizes"], ["expanded"]),
    ]
    shapes = {"a": ["i", "j", 4], "b": ["k", "l"], "c": ["m", 4, 2]}

    def inputs(*sizes):
        return {name: mixed(X.ravel(), *size) for name, size in zip("abc", sizes, strict=True)}

    calls = [
        inputs((3, 5, 4), (5, 4), (3, 4, 2)),
        inputs((1, 5, 4), (1, 1), (6, 4, 2)),
        inputs((3, 1, 4), (7, 4), (1, 4, 2)),
    ]
    outputs = ["difference", "product", "expanded"]
    model = onnx_model(nodes, calls[0], {"sizes": np.int64([3, 1, 1])}, outputs, shapes=shapes)
    for call in calls:
        assert_agrees(model, call)
    with pytest.raises(fp8_iree.ArgumentError, match="'difference': the operands' sizes do not"):
        run(model, *inputs((3, 5, 4), (2, 4), (3, 4, 2)).values())


@pytest.mark.parametrize("residual", ["x", "other"])
def test_sizes_that_are_sure_to_be_equal_cost_no_fusion(residual):
    """The sizes of `x` are equal by their origin, and those of `other` by their name."""
    x = np.ones((3, 64), np.float32)
    weights = {"w": np.ones((64, 64), np.int8), "s": np.float32(1), "z": np.int8(0)}
    nodes = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        make_node("MatMulInteger", ["q", "w"], ["sums"]),
        make_node("Cast", ["sums"], ["real"], to=TensorProto.FLOAT),
        make_node("Add", ["real", residual], ["once"]),
        make_node("Sub", ["once", residual], ["y"]),
    ]
    size = [None if residual == "x" else "rows", 64]
    model = onnx_model(nodes, {"x": x, "other": x}, weights, shapes={"x": size, "other": size})
    assert "arith.addf, arith.subf" in fp8_iree.explain(model.SerializeToString(), "sm_90a")


def test_a_reshape_to_sizes_that_are_computed():
    nodes = [
        make_node("Shape", ["x"], ["rows"], end=1),
        make_node("Div", ["rows", "two"], ["half"]),
        make_node("Concat", ["half", "two", "four"], ["sizes"], axis=0),
        make_node("Reshape", ["x", "sizes"], ["y"]),
    ]
    inputs, weights = {"x": np.tile(X, (3, 1))}, {"two": np.int64([2]), "four": np.int64([4])}
    assert_agrees(onnx_model(nodes, inputs, weights, shapes={"x": ["rows", 4]}), inputs)


def test_an_integer_matmul_with_zero_points_gets_a_kernel():
    codes = np.arange(256).astype(np.uint8)
    inputs = {"a": mixed(codes, 24, 64), "b": mixed(codes, 64, 16)}
    weights = {"a_zero": np.uint8(131), "b_zero": codes[100:116]}
    model = onnx_model([make_node("MatMulInteger", [*inputs, *weights], ["y"])], inputs, weights)
    program = fp8_iree.compile(model.SerializeToString(), "sm_90a", device="sim")
    assert not difference(program(*inputs.values()), *run_onnx_runtime(model, inputs))
    assert program.signature().matmuls[0]["kernels"]


def test_a_dynamically_quantised_layer_with_constant_weights():
    """The sums of the weights' rows are a kernel that reads only constants."""
    inputs = {"x": mixed(X.ravel() - 2, 5, 64)}
    # Without VNNI, ONNX Runtime saturates pairs of products of larger weights to 16 bits.
    weights = {"w": mixed(np.arange(-64, 64).astype(np.int8), 64, 16)}
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        make_node("MatMulInteger", ["q", "w", "zero"], ["y"]),
    ]
    model = onnx_model(nodes, inputs, weights)
    fp8_iree.compile(model.SerializeToString(), "sm_90a")
    program = fp8_iree.compile(model.SerializeToString(), "sm_90a", device="sim")
    assert not difference(program(*inputs.values()), *run_onnx_runtime(model, inputs))


def test_a_quantised_batch_that_may_broadcast_keeps_its_kernel():
    codes, weights = np.ones((2, 64, 64), np.int8), {"s": np.float32(0.5)}
    nodes = [make_node("DequantizeLinear", [name, "s"], [name.upper()]) for name in "ab"]
    nodes.append(make_node("MatMul", ["A", "B"], ["y"]))
    shapes = {"a": ["i", 64, 64], "b": ["j", 64, 64]}
    model = onnx_model(nodes, {"a": codes, "b": codes}, weights, shapes=shapes)
    assert "wgmma" in fp8_iree.explain(model.SerializeToString(), "sm_90a")


def test_two_bit_weights():
    weights = {
        "signed": np.array([-2, -1, 0, 1, -1], ml_dtypes.int2),
        "unsigned": np.array([3, 0, 1, 2, 3], ml_dtypes.uint2),
        "scale": np.float32(0.5),
    }
    nodes = [make_node("DequantizeLinear", [name, "scale"], [name[0]]) for name in [*weights][:2]]
    signed, unsigned = run(onnx_model(nodes, {}, weights, "su", opset=25))
    assert (signed.tolist(), unsigned.tolist()) == ([-1, -0.5, 0, 0.5, -0.5], [1.5, 0, 0.5, 1, 1.5])


def contributed_model(nodes, inputs, weights, result):
    """A model with ONNX Runtime's own operators, in which only inputs and outputs have types."""
    model = onnx_model([], inputs, weights, outputs=(), opset=17)
    model.opset_import.append(helper.make_opsetid(nodes[0].domain, 1))
    model.graph.node.extend(nodes)
    model.graph.output.append(declared("y", result))
    return model


def test_onnx_runtimes_own_quantisers():
    nodes = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["q"], domain="com.microsoft"),
        make_node("DequantizeLinear", ["q", "s", "z"], ["d"], domain="com.microsoft"),
        make_node("Relu", ["d"], ["y"]),
    ]
    inputs, weights = {"x": X * 3001 - 50}, {"s": np.float32(0.3), "z": np.uint16(40000)}
    assert_agrees(contributed_model(nodes, inputs, weights, X), inputs)


def test_onnx_runtimes_own_unsigned_sum():
    operands = ["a", "s", "z", "b", "s", "z", "t", "z"]
    nodes = [make_node("QLinearAdd", operands, ["y"], domain="com.microsoft")]
    inputs = {"a": np.uint8([0, 200, 255, 90]), "b": np.uint8([3, 130, 255, 200])}
    weights = {"s": np.float32(0.5), "t": np.float32(0.7), "z": np.uint8(140)}
    assert_agrees(contributed_model(nodes, inputs, weights, inputs["a"]), inputs)


def test_an_operator_of_another_domain_is_not_taken_for_its_namesake():
    nodes = [make_node("Relu", ["x"], ["y"], "mine", domain="org.example")]
    with pytest.raises(
        fp8_iree.CompileError, match=r"'mine': IREE cannot import org\.example\.Relu"
    ):
        run(contributed_model(nodes, {"x": X}, {}, X), X)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_grid_sampling_far_outside_the_image(mode):
    points = np.float32([-1e9, -3, -1.25, -1, -0.5, 0, 0.3, 1, 1.2, 2, 1e9])
    inputs = {"image": X[None, None] + 1, "grid": mixed(points, 1, 9, 9, 2)}
    node = make_node("GridSample", inputs, ["y"], mode=mode)
    assert_agrees(onnx_model([node], inputs), inputs)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("MatMul", ["x", "x"], ["y"], "fc1"), "MatMul node 'fc1'.*Incompatible"),
        (make_node("Relu", ["missing"], ["y"], "act"), "Relu node 'act'"),
        (make_node("Swish", ["x"], ["y"], "gate"), "Swish node 'gate'"),
        (make_node("CumSum", ["x", "n"], ["y"], "sums"), "^CumSum node 'sums': IREE cannot"),
        (make_node("Cast", ["x"], ["y"], to=11), "^Cast node with output 'y': IREE does not comp"),
    ],
)
def test_an_error_names_its_node(node, message):
    model = onnx_model([], {"x": X, "n": np.int32(1)}, outputs=())
    model.graph.node.append(node)
    element = np.float64 if node.op_type == "Cast" else np.float32
    model.graph.output.append(declared("y", X.astype(element), [None, 4]))
    with pytest.raises(fp8_iree.CompileError, match=message):
        fp8_iree.compile(model.SerializeToString(), "cpu")
