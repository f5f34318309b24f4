"""Builds ONNX models and PyTorch exports, and compares our results with the frameworks' own."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from iree.compiler.extras.fx_importer import FxImporter
from onnx import helper, numpy_helper

import fp8_iree

onnxruntime.set_default_logger_severity(4)


def usually(usual, everything):
    """A test's parameters, of which all but the usual ones run only with `--all-imports`."""
    others = (value for value in everything if value not in usual)
    return [*usual, *(pytest.param(value, marks=pytest.mark.all_imports) for value in others)]


def edge_values(dtype):
    """Twelve values of a type, among them those that an importer is likely to get wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.arange(12) % 3 == 0
    if dtype.kind not in "iu":
        return np.array([1, 0, -0.0, 2.5, -3, 0.5, -1.5, 100, -100, np.inf, -np.inf, np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.kind == "u":
        half = high // 2
        return np.array([1, 0, 2, 3, 7, 8, 100, half, half + 1, high - 55, high - 1, high], dtype)
    return np.array([1, 0, 2, 3, 7, 100, -1, -2, -7, -100, low + 1, high], dtype)


def mixed(values, *shape):
    """A tensor of these values, in a fixed but irregular order."""
    return np.random.default_rng(0).choice(values, shape)


def declared(name, array, shape=None):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape if shape is None else shape)


def onnx_model(nodes, inputs, weights=None, outputs=("y",), opset=21, shapes=None):
    """A model whose results' types are inferred. `shapes` overrides some inputs' shapes."""
    arguments = [declared(name, array, (shapes or {}).get(name)) for name, array in inputs.items()]
    constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "main", arguments, results, constants)
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model_gen_version(graph, opset_imports=opsets)
    return onnx.shape_inference.infer_shapes(model, check_type=True, data_prop=True)


def run_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run(source, *inputs):
    """Our results on the CPU, always as a tuple."""
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    results = fp8_iree.compile_and_run(source, *inputs, target="cpu")
    return results if isinstance(results, tuple) else (results,)


def exported(function, *inputs, dynamic_shapes=None):
    """The torch dialect's text for a function of tensors."""
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *xs: function(*xs)})()
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    importer = FxImporter()
    importer.import_frozen_program(program.run_decompositions({}))
    return str(importer.module)


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    return bits.numpy().view(getattr(ml_dtypes, name))


def difference(result, expected, rtol=1e-4, atol=1e-6):
    """How two arrays differ, or `None`. Floats may differ by a tolerance, and by one rounding."""
    result, expected = np.asarray(result), np.asarray(expected)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"{result.dtype}{result.shape} for {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "biu":
        wrong = result != expected
    else:
        if expected.itemsize == 2:
            rtol = atol = max(rtol, 2 * float(ml_dtypes.finfo(expected.dtype).eps))
        wide = result.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(*wide, rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return None
    return f"{result[wrong][:6]} for {expected[wrong][:6]} at {np.argwhere(wrong)[:6].tolist()}"


def differences(names, results, expected):
    found = {
        name: difference(result, wanted)
        for name, result, wanted in zip(names, results, expected, strict=True)
    }
    return {name: text for name, text in found.items() if text}
