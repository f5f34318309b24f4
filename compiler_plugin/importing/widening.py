"""Runs an operator in a wider type where IREE would get it wrong in its own.

IREE's importer forgets that an integer is unsigned, rounds every step of a half-precision
reduction, and cannot rank a NaN. An operator with such operands is given others that IREE gets
right, and its results are converted back. Integers then wrap around, as they would have.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir

from compiler_plugin.importing import casts, torch_values
from compiler_plugin.importing.torch_values import element_name, is_tensor
from compiler_plugin.ir import floats, ops
from compiler_plugin.ir.floats import compare
from compiler_plugin.ir.values import Val


def _names(onnx: str, aten: str = "") -> frozenset[str]:
    return frozenset([*(f"onnx.{n}" for n in onnx.split()), *(f"aten.{n}" for n in aten.split())])


_SIGNED = {"ui8": "si32", "ui16": "si32", "ui32": "si64"}
_SINGLE = {"f16": "f32", "bf16": "f32"}
#: An attribute of the ops that round a widened ONNX operator's result.
_ROUNDS = "fp8.rounds"

#: The operators that never read an element's value. Weights that pass through them stay as they are
#: stored.
_MOVING = _names(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Shape Size "
    "Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze",
    "_assert_tensor_metadata _unsafe_view alias clone contiguous detach embedding expand "
    "flatten gather index_select mT permute reshape select size slice squeeze sym_size t "
    "transpose unflatten unsqueeze view",
)
#: The operators that need no sign, unless PyTorch promotes an operand to their result's type.
_BITWISE = _names(
    "BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor",
    "__and__ __or__ __xor__ bitwise_and bitwise_not bitwise_or bitwise_xor cat stack",
)
#: The operators in which IREE takes a true boolean for -1, or adds booleans modulo 2.
_COUNTING = _names("ScatterElements ScatterND", "argmax argmin cumsum scatter_add sort sum topk")
#: The few PyTorch operators that can give signed bytes without crashing IREE.
_SAFE_FOR_BYTES = _names("", "_to_copy add sub to")
#: The operators in which PyTorch ranks a NaN beyond every number.
_RANKING = _names("", "argmax argmin argsort kthvalue max min sort topk")
#: The operators that PyTorch and ONNX Runtime compute in f32 from half-precision operands, and
#: round once.
_ACCUMULATING = _names(
    "AveragePool BatchNormalization CumSum GlobalAveragePool GlobalLpPool GroupNormalization "
    "InstanceNormalization LayerNormalization Log LogSoftmax LpNormalization LpPool LRN Mean "
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum "
    "ReduceSumSquare Softmax",
    "_adaptive_avg_pool2d _log_softmax _softmax adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d "
    "avg_pool2d avg_pool3d cumprod cumsum group_norm layer_norm linalg_vector_norm log_softmax "
    "logsumexp mean native_group_norm native_layer_norm prod rms_norm softmax std sum var",
)

# No type is wider than ui64, so its operators are sorted by what they need of it.
#: The operators that give the same bits whether the integers are read as signed or unsigned.
_MODULAR = _names(
    "Add Compress CumSum Einsum Equal MatMul Mul NonZero Pad Pow ReduceL1 ReduceProd ReduceSum "
    "ReduceSumSquare Resize Sub Sum Trilu Where",
    "add eq flip index mul ne sub where",
)
#: The operators that need only the order. Flipping the top bit makes the unsigned one signed.
_ORDERING = _names(
    "ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin TopK"
)
#: The operators that IREE passes on as aten ones, which `arithmetic` converts with their signs.
_CONVERTED_LATER = _names("Abs Div Mod")
_SCATTERS = _names("Scatter ScatterElements ScatterND")


@dataclass(frozen=True)
class _Change:
    """The element type that an operator gets in place of another, with casts there and back."""

    element: str
    there: Callable[[Val], Val]
    back: Callable[[Val], Val]


def widen(op: ir.Operation) -> None:
    """Change the operands and results of any op of the torch dialect, if they need it."""
    name = torch_values.base_name(op)
    operands = [tensor for operand in op.operands for tensor in _tensors_in(operand)]
    if len(op.regions) or _has_sequence(op):
        return
    given = set(map(element_name, operands))
    results = {element_name(result) for result in op.results if is_tensor(result)}
    if name in _MOVING or "quantize" in name or (name in _BITWISE and given == results):
        return
    wider = dict(_SIGNED)
    if name in _ACCUMULATING:
        wider |= _SINGLE
    if name in _COUNTING:
        wider["i1"] = "si32"
    if name.startswith("aten.") and name not in _SAFE_FOR_BYTES and "si8" in results:
        wider["si8"] = "si32"
    changes = {narrow: _widened(narrow, wider[narrow]) for narrow in given & wider.keys()}
    if name in ("aten.all", "aten.any"):  # whose results are bytes if their operands are
        changes = {"ui8": _widened("ui8", "i1")} if "ui8" in given else {}
    elif name.startswith("onnx.QLinear"):
        changes = _recentred(op) if "ui8" in given else {}
    elif "ui64" in given and name not in _CONVERTED_LATER:
        changes["ui64"] = _reinterpreted(op, name)
    elif name in _RANKING and _needs_rank_of_nan(op, name):
        is_nan_least = name in ("aten.argmin", "aten.min")
        changes |= {real: _keyed(real, is_nan_least) for real in given & {"f32", *_SINGLE}}
    _apply(op, changes)


def _widened(narrow: str, wide: str) -> _Change:
    there = partial(casts.convert, source=narrow, target=wide)
    return _Change(wide, there, partial(casts.convert, source=wide, target=narrow))


def _needs_rank_of_nan(op: ir.Operation, name: str) -> bool:
    """Whether an op's result depends on where NaN ranks.

    IREE's maxima and minima keep a NaN, and only the positions that it gives are wrong.
    """
    if name in ("aten.max", "aten.min"):
        return len(op.results) == 2 and bool(ops.users(op.results[1]))
    return True


def _keyed(element: str, is_nan_least: bool) -> _Change:
    """The change from floats to integer keys in the same order, with NaN at one end."""

    def there(value: Val) -> Val:
        key = floats.ordered_bits((value.to("f32") + 0).bitcast("i32"))  # -0 becomes 0
        return compare("UNO", value, value).select(-(2**31) if is_nan_least else 2**31 - 1, key)

    return _Change("si32", there, lambda key: floats.ordered_bits(key).bitcast("f32").to(element))


def _flipped(element: str, bit: int) -> _Change:
    return _Change(element, lambda value: value ^ bit, lambda value: value ^ bit)


def _recentred(op: ir.Operation) -> dict[str, _Change]:
    """The change from ui8 to si8 for a quantised operator.

    Such an operator saturates, but means the same with codes and zero points 128 less.
    """
    codes = [value for value in (*op.operands, *op.results) if element_name(value) == "ui8"]
    if len(codes) % 2 or any(map(torch_values.is_none, op.operands)):
        raise ops.error_at(op, "with uint8 data, this operator needs all of its zero points")
    return {"ui8": _flipped("si8", 1 << 7)}


def _reinterpreted(op: ir.Operation, name: str) -> _Change:
    if name in _SCATTERS:
        is_ordering = torch_values.option(op, "reduction", "none") in ("max", "min")
        return _flipped("si64", is_ordering << 63)
    is_nearest = name != "onnx.Resize" or torch_values.option(op, "mode", "nearest") == "nearest"
    if name not in _MODULAR | _ORDERING or not is_nearest:
        raise ops.error_at(op, f"{name} is not supported for uint64")
    return _flipped("si64", (name in _ORDERING) << 63)


def _tensors_in(operand: ir.Value) -> list[ir.Value]:
    listed = ops.producer(operand, "torch.prim.ListConstruct")
    return list(filter(is_tensor, listed.operands if listed else [operand]))


def _has_sequence(op: ir.Operation) -> bool:
    """Whether an op takes or gives a non-literal list of tensors. Such ops only move data."""
    return any(
        str(value.type).startswith(("!torch.list<vtensor", "!torch.optional"))
        and not ops.producer(value, "torch.prim.ListConstruct")
        for value in (*op.operands, *op.results)
    )


def _before_rounding(value: ir.Value) -> ir.Value | None:
    """The f32 result that `value` was rounded from. ONNX Runtime passes that on to the next op."""
    wrapped = ops.producer(value, "torch_c.from_builtin_tensor")
    rounding = wrapped and ops.producer(wrapped.operands[0], "linalg.generic")
    if rounding is None or _ROUNDS not in rounding.attributes:
        return None
    return rounding.operands[0].owner.operands[0]


def _apply(op: ir.Operation, changes: Mapping[str, _Change]) -> None:
    def changed(value: ir.Value) -> ir.Value:
        if listed := ops.producer(value, "torch.prim.ListConstruct"):
            items = list(map(changed, listed.operands))
            return value if items == list(listed.operands) else torch_values.new_list(items, value)
        if not is_tensor(value) or not (change := changes.get(element_name(value))):
            return value
        if (unrounded := _before_rounding(value)) is not None and change.element == "f32":
            return unrounded
        wide = casts.mapped(value, change.element, change.there, op)
        return torch_values.wrap(wide, change.element)

    for number, operand in enumerate(op.operands):
        op.operands[number] = changed(operand)
    for result in filter(is_tensor, op.results):
        element, uses = element_name(result), ops.uses(result)
        if change := changes.get(element):
            result.set_type(torch_values.with_element(result.type, change.element))
            with ir.InsertionPoint.after(op):
                narrow = casts.mapped(result, element, change.back, op)
                if element in _SINGLE and change.element == "f32" and torch_values.opset(op):
                    narrow.owner.attributes[_ROUNDS] = ir.UnitAttr.get()
                ops.redirect(uses, torch_values.wrap(narrow, element))
