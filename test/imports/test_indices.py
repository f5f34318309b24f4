"""An index out of range is an error, or means what StableHLO says. It never reaches memory."""

import numpy as np
import pytest
import torch
from frameworks import difference, exported, onnx_model, run, run_onnx_runtime, usually
from onnx.helper import make_node
from torch.nn import functional

import fp8_iree

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
#: Just past each end, far enough to leave the process's memory, and valid once cut to 32 bits.
BAD = 4, -5, 10**9, 2**32 + 1, -(2**63)

ONNX = {
    "Gather": (np.int64([-1, 0, -4]), None),
    "GatherElements": (np.int64([[-1, 0, -4]]), None),
    "GatherND": (np.int64([[-1, 2], [0, -3]]), None),
    "ScatterElements": (np.int64([[-1, 0, -4]]), np.float32([[20, 21, 22]])),
    "ScatterND": (np.int64([[-1, 2], [0, -3]]), np.float32([20, 21])),
}


def with_first(indices, index):
    changed = indices.copy()
    changed.flat[0] = index
    return changed


@pytest.mark.parametrize("operator", ONNX)
def test_onnx_counts_from_the_end_and_names_the_node_of_a_bad_index(operator):
    indices, updates = ONNX[operator]
    inputs = {"table": TABLE, "indices": indices} | ({} if updates is None else {"new": updates})
    model = onnx_model([make_node(operator, inputs, ["y"], "lookup")], inputs)
    program = fp8_iree.compile(model.SerializeToString(), "cpu")
    assert not difference(program(*inputs.values()), *run_onnx_runtime(model, inputs))
    bad = [with_first(indices, index) for index in BAD]
    if operator.endswith("ND"):  # a column that is too large, though the table has such an offset
        bad.append(np.int64([[0, 3], [0, 0]]))
    for inputs["indices"] in bad:
        with pytest.raises(fp8_iree.ArgumentError, match=f"{operator} node 'lookup': an index is"):
            program(*inputs.values())


#: Each function, and whether it takes negative indices.
TORCH = {
    "embedding": (lambda table, ids: functional.embedding(ids, table), False),
    "index_select": (lambda table, ids: table.index_select(0, ids), False),
    "gather": (lambda table, ids: table.gather(0, ids[None]), False),
    "scatter": (lambda table, ids: table.scatter(0, ids[None], -table[:1]), False),
    "scatter_add": (lambda table, ids: table.scatter_add(0, ids[None], table[:1]), False),
    "one_hot": (lambda table, ids: functional.one_hot(ids, 4), False),
    "index": (lambda table, ids: table[ids], True),
    "index_put": (lambda table, ids: table.index_put((ids,), -table[:3]), True),
    "accumulate": (lambda table, ids: table.index_put((ids // 2 * 2,), table[:3], True), True),
}


@pytest.mark.parametrize("name", TORCH)
def test_pytorch_refuses_the_indices_that_it_refuses_itself(name):
    (function, takes_negatives), table = TORCH[name], torch.tensor(TABLE)
    ids = np.int64([-1, 0, 2] if takes_negatives else [3, 0, 2])
    program = fp8_iree.compile(exported(function, table, torch.tensor(ids)), "cpu")
    assert not difference(program(TABLE, ids), function(table, torch.tensor(ids)).numpy())
    for index in (*BAD, *[-1] * (not takes_negatives)):
        with pytest.raises(fp8_iree.ArgumentError, match="an index is out of range"):
            program(TABLE, with_first(ids, index))


def test_a_loss_skips_its_ignored_targets_and_refuses_others():
    inputs = {"scores": TABLE, "targets": np.int64([2, -100, 0, 1])}
    node = make_node("NegativeLogLikelihoodLoss", inputs, ["y"], ignore_index=-100)
    model = onnx_model([node], inputs)
    program = fp8_iree.compile(model.SerializeToString(), "cpu")
    assert not difference(program(*inputs.values()), *run_onnx_runtime(model, inputs))
    with pytest.raises(fp8_iree.ArgumentError, match="an index is out of range"):
        program(TABLE, np.int64([2, 3, 0, 1]))


def test_an_integer_division_by_zero_is_an_error():
    inputs = {"a": np.int32([7, -(2**31)]), "b": np.int32([-2, -1])}
    model = onnx_model([make_node("Div", inputs, ["y"])], inputs)
    assert run(model, *inputs.values())[0].tolist() == [-3, -(2**31)]
    with pytest.raises(fp8_iree.ArgumentError, match="output 'y': an integer is divided by zero"):
        run(model, inputs["a"], np.int32([1, 0]))


STABLEHLO = """
func.func @main(%table: tensor<4x3xf32>, %ids: tensor<3x1xTYPE>, %new: tensor<3x3xf32>)
    -> (tensor<3x3xf32>, tensor<4x3xf32>) {
  %rows = "stablehlo.gather"(%table, %ids) <{
    dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0],
                                          start_index_map = [0], index_vector_dim = 1>,
    slice_sizes = array<i64: 1, 3>}> : (tensor<4x3xf32>, tensor<3x1xTYPE>) -> tensor<3x3xf32>
  %updated = "stablehlo.scatter"(%table, %ids, %new) <{
    scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],
      inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%old: tensor<f32>, %given: tensor<f32>):
    stablehlo.return %given : tensor<f32>
  }) : (tensor<4x3xf32>, tensor<3x1xTYPE>, tensor<3x3xf32>) -> tensor<4x3xf32>
  return %rows, %updated : tensor<3x3xf32>, tensor<4x3xf32>
}"""


@pytest.mark.parametrize(
    ("element", "ids"), [("i32", np.int32([-7, 1, 10**9])), ("ui8", np.uint8([200, 1, 4]))]
)
def test_stablehlo_clamps_a_gather_and_skips_a_scatter(element, ids):
    rows, updated = run(STABLEHLO.replace("TYPE", element), TABLE, ids[:, None], -TABLE[:3])
    np.testing.assert_array_equal(rows, TABLE[ids.clip(0, 3)])
    np.testing.assert_array_equal(updated, TABLE * [[1], [-1], [1], [1]])


def lookup(body):
    """A linalg program whose body makes `%y` from `%table`, `%i` and its comparison `%is_small`."""
    return f"""
    func.func @main(%table: tensor<?xf32>, %ids: tensor<?xi32>) -> tensor<?xf32> {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c50 = arith.constant 50 : index
      %zero = arith.constant 0.0 : f32
      %count = tensor.dim %ids, %c0 : tensor<?xi32>
      %empty = tensor.empty(%count) : tensor<?xf32>
      %ys = linalg.map ins(%ids : tensor<?xi32>) outs(%empty : tensor<?xf32>) (%id: i32, %_: f32) {{
        %i = arith.index_cast %id : i32 to index
        %is_small = arith.cmpi slt, %i, %c50 : index
        {body}
        linalg.yield %y : f32
      }}
      return %ys : tensor<?xf32>
    }}"""


READ = "tensor.extract %table[%i] : tensor<?xf32>"
#: Each body, and whether it gives zero for an index of 50 or more.
BODIES = {
    "plain": (f"%y = {READ}", False),
    "masked": (f"%x = {READ} %y = arith.select %is_small, %x, %zero : f32", True),
    "branch": (
        f"%y = scf.if %is_small -> f32 {{ %x = {READ} scf.yield %x : f32 }} "
        "else { scf.yield %zero : f32 }",
        True,
    ),
    "loop": (
        "%end = arith.addi %i, %c1 : index "
        "%y = scf.for %j = %c0 to %end step %c1 iter_args(%last = %zero) -> f32 { "
        f"%x = {READ.replace('%i', '%j')} scf.yield %x : f32 }}",
        False,
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_linalg_reads_only_its_own_tensors(name):
    body, is_masked = BODIES[name]
    program, table = fp8_iree.compile(lookup(body), "cpu"), np.float32([5, 6, 7])
    assert program(table, np.int32([2, 0, 10**9 * is_masked])).tolist() == [
        7,
        5,
        5 * (not is_masked),
    ]
    assert not program(table, np.int32([])).size
    for size, index in (3, 3), (3, 49), (0, 0):
        with pytest.raises(fp8_iree.ArgumentError, match=r"<mlir>:\d+:\d+: an index is out of"):
            program(table[:size], np.int32([0, index]))


def test_a_slice_at_a_given_offset_is_checked():
    program = fp8_iree.compile(
        """func.func @main(%x: tensor<8xf32>, %start: index) -> tensor<3xf32> {
          %y = tensor.extract_slice %x[%start] [3] [2] : tensor<8xf32> to tensor<3xf32>
          return %y : tensor<3xf32>
        }""",
        "cpu",
    )
    x = np.arange(8, dtype=np.float32)
    assert program(x, 3).tolist() == [3, 5, 7]
    for start in 4, -1, 10**9:
        with pytest.raises(fp8_iree.ArgumentError, match="a slice is out of range"):
            program(x, start)


@pytest.mark.parametrize("target", usually(["sm_90a"], ["gfx942"]))
def test_a_gpu_program_checks_its_indices_too(target):
    inputs = {"table": TABLE, "ids": np.int64([[1, -1]]), "points": np.int64([[0, 1]])}
    nodes = [
        make_node("Gather", ["table", "ids"], ["rows"], "embed"),
        make_node("ScatterND", ["table", "points", "new"], ["y"], "store"),
    ]
    weights, shapes = {"new": np.float32([9])}, {"ids": ["batch", "tokens"]}
    model = onnx_model(nodes, inputs, weights, ["rows", "y"], shapes=shapes).SerializeToString()
    fp8_iree.compile(model, target)
    program = fp8_iree.compile(model, target, device="sim")
    np.testing.assert_array_equal(program(*inputs.values())[0], TABLE[inputs["ids"]])
    with pytest.raises(fp8_iree.ArgumentError, match="Gather node 'embed'"):
        program(TABLE, np.int64([[1, 4]]), inputs["points"])
    with pytest.raises(fp8_iree.ArgumentError, match="ScatterND node 'store'"):
        program(TABLE, inputs["ids"], np.int64([[0, 3]]))


def test_a_recurrent_layer_refuses_a_sequence_that_is_cut_short():
    inputs = {"x": np.ones((3, 2, 2), np.float32), "lengths": np.int32([3, 3])}
    weights = {name: np.full((1, 2, 2), 0.3, np.float32) for name in "wr"}
    weights["b"] = np.zeros((1, 4), np.float32)
    node = make_node("RNN", ["x", "w", "r", "b", "lengths"], ["y", "last"], hidden_size=2)
    model = onnx_model([node], inputs, weights, ("y", "last"), opset=17)
    ours, theirs = run(model, *inputs.values()), run_onnx_runtime(model, inputs)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4)
    with pytest.raises(fp8_iree.ArgumentError, match="the full length"):
        run(model, inputs["x"], np.int32([3, 1]))
