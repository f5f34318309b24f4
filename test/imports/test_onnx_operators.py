"""ONNX's operators on the edge values of each type, against ONNX Runtime.

All the operators of one type are compiled as one model, which saves most of the time.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from frameworks import differences, edge_values, mixed, onnx_model, run, run_onnx_runtime, usually
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

UNARY = """Abs Neg Sign Relu BitwiseNot Not Floor Ceil Round Reciprocal Sqrt Exp Log Erf Sin Cos Tan
Tanh Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Sigmoid HardSigmoid HardSwish Softplus Softsign Mish
Elu Selu Celu LeakyRelu ThresholdedRelu Gelu IsNaN IsInf Shrink"""
BINARY = """Add Sub Mul Max Min Mean Sum Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor
BitwiseAnd BitwiseOr BitwiseXor PRelu"""
USUAL_TYPES = ["uint8", "uint64", "float32"]
TYPES = [*USUAL_TYPES, "bool", "uint16", "uint32", "int8", "int16", "int32", "int64", "float16"]
#: By a part of the type's name: the operators that are refused, or that no evaluator gets right.
LEFT_OUT = {
    "int": ("Shrink", "ReduceMean", "ReduceLogSumExp"),
    "int64": ("Resize",),
    "uint64": ("PRelu", "ReduceL2"),
    "float16": ("Sign",),
    "bool": ("Resize",),
}


@dataclass
class Case:
    """One node. Its operands are named in `inputs_of` and `WEIGHTS`."""

    operator: str
    operands: str
    attributes: dict
    results: int = 1

    @property
    def name(self):
        return f"{self.operator}({self.operands}){self.attributes or ''}"

    @property
    def outputs(self):
        return [f"{self.name}:{number}" for number in range(self.results)]

    @property
    def node(self):
        operands = [name.strip("-") for name in self.operands.split()]
        return helper.make_node(self.operator, operands, self.outputs, **self.attributes)


def case(operator, operands, results=1, **attributes):
    return Case(operator, operands, attributes, results)


WEIGHTS = {
    "last": np.int64([-1]),
    "first": np.int64(0),
    "three": np.int64([3]),
    "pads": np.int64([1, 0, 0, 2]),
    "classes": np.int64([3, 0, 2, 1, 1, 0]),
    "picks": np.int64([2, -1, 0]),
    "places": np.int64([[1, 0, -1, 2], [2, -5, 3, 0]]),
    "points": np.int64([[1, -1], [0, 2]]),
    "doubled": np.float32([1, 1, 2, 2]),
    "step": np.float32(0.37),
    "coarse": np.float32(93.7),
    "steps": np.float32([0.11, 0.05, 0.23]),
    "bias": np.int32([1000, -2000, 7]),
}


def inputs_of(dtype):
    values = edge_values(dtype)
    finite = values[np.isfinite(values)]
    small = finite[np.abs(finite.astype(np.float64)) < 256]
    return {
        "x": values,
        "column": values[:, None],
        "square": np.tile(values, (12, 1)),
        "divisor": values[values != 0] if values.dtype.kind != "f" else values,
        "exponent": np.array([0, 1, 2, 3], dtype),
        "bases": small[:, None],
        "castable": np.array([0, 1, 2.5, 0.9, 100.5, 127], dtype) if "f" in dtype else values,
        "matrix": mixed(values, 6, 4),
        "finite": mixed(finite, 6, 4),
        "small": mixed(small, 6, 4),
        "right": mixed(finite, 4, 3),
        "updates": mixed(finite, 2, 4),
        "pair": finite[-2:],
        "image": mixed(finite, 1, 2, 5, 5),
        "filters": mixed(finite, 3, 2, 2, 2),
        "shares": np.array([0.25, 0.5, 1.5, 0.75]).astype(dtype),
        "low": np.array(3, dtype),
        "high": np.array(finite.max()),
        "zero": np.array(finite[-3]),
        "zeros": finite[-3:],
        "mask": edge_values(bool),
    }


CASES = [
    *(case(operator, "x") for operator in UNARY.split()),
    *(case(operator, "square column") for operator in BINARY.split()),
    *(case("Cast", "castable", to=helper.np_dtype_to_tensor_dtype(np.dtype(t))) for t in TYPES),
    case("Cast", "x", to=onnx.TensorProto.BOOL),
    case("Div", "column divisor"),
    case("Mod", "column divisor"),
    case("Mod", "column divisor", fmod=1),
    case("Pow", "bases exponent"),
    case("BitShift", "column x", direction="LEFT"),
    case("BitShift", "column x", direction="RIGHT"),
    case("Clip", "x low high"),
    case("Clip", "finite - low"),
    case("Where", "mask x column"),
    *(case(f"Reduce{kind}", "finite last") for kind in ("Max", "Min")),
    *(case(f"Reduce{kind}", "small last") for kind in ("Sum", "Prod", "Mean", "L1", "L2")),
    *(case(f"Reduce{kind}", "small last") for kind in ("SumSquare", "LogSumExp")),
    *(case(f"Arg{kind}", "finite", axis=1) for kind in ("Max", "Min")),
    case("ArgMax", "finite", select_last_index=1),
    case("TopK", "finite three", 2),
    case("TopK", "finite three", 2, largest=0),
    case("CumSum", "small first"),
    case("Softmax", "finite"),
    case("LogSoftmax", "finite"),
    case("Hardmax", "finite"),
    case("SoftmaxCrossEntropyLoss", "small classes shares"),
    case("NegativeLogLikelihoodLoss", "small classes shares", ignore_index=2),
    case("MatMul", "small right"),
    case("MatMulInteger", "finite right"),
    case("MatMulInteger", "finite right zero zeros"),
    case("QLinearMatMul", "finite step zero right steps zeros coarse low"),
    case("ConvInteger", "image filters zero low", pads=[1, 0, 1, 1]),
    case("QLinearConv", "image step zero filters step low coarse low bias", pads=[1, 1, 0, 0]),
    case("DynamicQuantizeLinear", "finite", 3),
    case("MaxPool", "image", kernel_shape=[2, 2]),
    case("MaxPool", "image", kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]),
    case("AveragePool", "image", kernel_shape=[2, 2]),
    case("GlobalMaxPool", "image"),
    case("Resize", "image - doubled"),
    case("Pad", "matrix pads high"),
    case("Pad", "matrix pads", mode="edge"),
    case("Trilu", "matrix"),
    case("Gather", "matrix picks"),
    case("GatherElements", "matrix places"),
    case("GatherND", "matrix points"),
    case("ScatterND", "matrix points pair"),
    *(
        case("ScatterElements", "finite places updates", reduction=kind)
        for kind in ("none", "add", "mul")
    ),
]


def model_of(cases, inputs):
    """The model, and the inputs that it uses."""
    used = {name for case in cases for name in case.operands.split()}
    inputs = {name: array for name, array in inputs.items() if name in used}
    weights = {name: array for name, array in WEIGHTS.items() if name in used}
    outputs = [name for case in cases for name in case.outputs]
    return onnx_model([case.node for case in cases], inputs, weights, outputs), inputs


def expected_results(dtype):
    """Each case that ONNX defines for a type, with its results."""
    for case in CASES:
        if any(part in dtype and case.operator in names for part, names in LEFT_OUT.items()):
            continue
        try:
            model, inputs = model_of([case], inputs_of(dtype))
        except onnx.shape_inference.InferenceError:
            continue
        try:
            yield case, run_onnx_runtime(model, inputs)
        except runtime_errors.Fail as error:
            assert "fmod attribute must be true" in str(error)
        except (runtime_errors.NotImplemented, runtime_errors.RuntimeException):
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(model).run(None, inputs)
            types = (output.type.tensor_type.elem_type for output in model.graph.output)
            dtypes = map(helper.tensor_dtype_to_np_dtype, types)
            yield case, list(map(np.astype, results, dtypes))


@pytest.mark.parametrize("dtype", usually(USUAL_TYPES, TYPES))
def test_operators_agree_with_onnx_runtime(dtype):
    cases, expected = zip(*expected_results(dtype), strict=True)
    model, inputs = model_of(cases, inputs_of(dtype))
    names = [output.name for output in model.graph.output]
    flat = [array for results in expected for array in results]
    assert not differences(names, run(model, *inputs.values()), flat)
