"""A quantised matrix that PyTorch takes for the float tensor that it replaces."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import as_bits, text_of
from fp8_iree.torch.nn import products
from fp8_iree.torch.nn.schemes import Scheme, dequantized
from fp8_iree.torch.ops import portable

aten = torch.ops.aten

#: The tensors that a weight may hold. All have codes and a scale.
PARTS = ("codes", "scale", "zero_point", "tensor_scale", "metadata", "input_scale", "input_order")

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)
#: These read a tensor's memory without going through PyTorch's dispatcher.
_EXPORTS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__format__)
#: Libraries find ties by `data_ptr`, so each weight needs its own. A kernel that is given one must
#: fault, and not read the codes as floats, so it has this bit, which no mapped address has.
_UNMAPPED = 1 << 62


class QuantizedWeight(Tensor):
    """Codes and scales, with the shape, the type and the values of the float matrix.

    `functional.linear` and `x @ weight.T` run our kernels. Any other op reads the dequantised
    values, and one that writes quantises them again. A view shares the parts, and its own sizes
    and strides say which elements of the float matrix it shows.
    """

    scheme: Scheme
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    tensor_scale: Tensor | None
    #: The positions of a 2:4 sparse matrix's codes.
    metadata: Tensor | None
    input_scale: Tensor | None
    #: The input that each column of codes multiplies, if the columns are stored in another order.
    input_order: Tensor | None
    #: This shows the matrix as its layer does, and is no slice or transpose of it.
    is_whole: bool

    @staticmethod
    def __new__(cls: Any, data: Tensor, requires_grad: bool = False) -> Any:
        """Wrap a weight again, as `Parameter` does. `accelerate` calls this after it moves one."""
        if not isinstance(data, QuantizedWeight) or data.is_meta:
            raise ArgumentError(
                "a quantised weight cannot be offloaded, or rebuilt from one plain tensor;"
                " give the layer's name to quantize_model's skip"
            )
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def of(
        scheme: Scheme, parts: dict[str, Any], dtype: torch.dtype, layout: Any = None
    ) -> "QuantizedWeight":
        """The weight that has these parts, or its view with `layout`'s shape and strides."""
        shape, strides, offset = layout or (scheme.shape, None, None)
        weight: QuantizedWeight = Tensor._make_wrapper_subclass(
            QuantizedWeight, shape, strides, offset, dtype=dtype, device=parts["codes"].device
        )
        weight.scheme = scheme
        weight.is_whole = weight.shape == scheme.shape and weight.is_contiguous()
        for name in PARTS:
            setattr(weight, name, parts.get(name))
        return weight

    @staticmethod
    def from_float(
        scheme: Scheme, weight: Tensor, order: Tensor | None = None
    ) -> "QuantizedWeight":
        """Quantise a float weight that has the scheme's shape, with `order` as `input_order`."""
        matrix = weight.t() if scheme.transposed else weight
        parts = scheme.recipe.tensors(matrix if order is None else matrix[:, order])
        return QuantizedWeight.of(scheme, parts | {"input_order": order}, weight.dtype)

    @staticmethod
    def zeros(scheme: Scheme, dtype: torch.dtype, device: Any) -> "QuantizedWeight":
        hollow = QuantizedWeight.from_float(scheme, torch.empty(scheme.shape, device="meta"))
        return hollow.map(lambda t: torch.zeros(t.shape, dtype=t.dtype, device=device), dtype)

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    def map(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        """A weight of each part after `change`, which must keep the parts' shapes and types."""
        parts = {name: change(part) for name, part in self.parts.items()}
        return QuantizedWeight.of(self.scheme, parts, dtype or self.dtype, _layout(self))

    def dequantize(self) -> Tensor:
        """The values as a plain tensor."""
        return _Dequantize.apply(self)

    def __repr__(self) -> str:
        return f"QuantizedWeight({text_of(self)} on {self.device}, {self.scheme.recipe.text})"

    def data_ptr(self) -> int:
        start = self.codes.data_ptr()
        return _UNMAPPED + start + self.storage_offset() if start else 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The parts are pickled as integers, since `pickle` cannot load PyTorch's FP8 tensors."""
        parts = {name: (as_bits(part), part.dtype) for name, part in self.parts.items()}
        attributes = {name: value for name, value in vars(self).items() if name not in PARTS}
        return _unpickled, (parts, attributes, self.dtype, _layout(self), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        rebuild, arguments = self.__reduce_ex__(None)
        duplicate: QuantizedWeight = rebuild(*copy.deepcopy(arguments, memo))
        return duplicate

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.parts), (self.scheme, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "QuantizedWeight":
        scheme, dtype, offset = context
        return QuantizedWeight.of(scheme, parts, dtype, (shape, strides, offset))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Having this method also keeps PyTorch's transformer layers off their fused float path."""
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if operands := _linear_operands(function, args, kwargs):
                return products.linear(*operands)
            if function in _EXPORTS:
                exported = function(args[0].dequantize(), *args[1:], **kwargs)
                if function is Tensor.numpy:
                    exported.flags.writeable = False  # a write would not reach the weight
                return exported
            if function == Tensor.data.__set__:
                return _set_data(*args)
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under `inference_mode`, ops such as `to` and `reshape` arrive whole.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = args[0]
        if torch.Tag.inplace_view in op.tags:
            raise ArgumentError(f"{op} cannot change the shape of a quantised weight")
        if op.is_view and op is not aten.view.dtype:
            views = op(_hollow(first, "meta"), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: _view(first, view), views)
        if op is aten._to_copy.default and _is_move(first, **kwargs):
            wait = not kwargs.get("non_blocking")
            return first.map(lambda part: part.to(kwargs["device"], non_blocking=not wait))
        if op is aten.copy_.default and _copy_parts(*args[:2]):
            portable.forget(first.codes)
            return first
        if op.name().partition("::")[2].startswith("new_") or op.name().endswith("_like"):
            return op(_hollow(first, first.device), *args[1:], **kwargs)
        return _on_float_values(op, args, kwargs)


class _Dequantize(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weight: QuantizedWeight) -> Tensor:
        return _float_matrix(weight).as_strided(*_layout(weight)).detach()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def _layout(tensor: Tensor) -> tuple[Any, Any, int]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _float_matrix(weight: QuantizedWeight) -> Tensor:
    """The whole float matrix, of which `weight` may be a view."""
    matrix = dequantized(weight).to(weight.dtype)
    return (matrix.t() if weight.scheme.transposed else matrix).contiguous()


def _hollow(weight: QuantizedWeight, device: Any) -> Tensor:
    """A plain tensor with the weight's layout, and no values."""
    whole = torch.empty(weight.scheme.shape, dtype=weight.dtype, device=device)
    return whole.as_strided(*_layout(weight))


def _view(weight: QuantizedWeight, like: Tensor) -> QuantizedWeight:
    # A view shares its base's version counter, which an inference tensor could not hold.
    with torch.inference_mode(weight.is_inference()):
        return QuantizedWeight.of(weight.scheme, weight.parts, weight.dtype, _layout(like))


def _unpickled(
    bits: dict[str, Any], attributes: dict[str, Any], dtype: Any, layout: Any, requires_grad: bool
) -> QuantizedWeight:
    parts = {name: part.view(part_type) for name, (part, part_type) in bits.items()}
    weight = QuantizedWeight.of(attributes["scheme"], parts, dtype, layout)
    weight.__dict__.update(attributes)
    weight.requires_grad = requires_grad
    return weight


def _is_whole(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedWeight) and tensor.is_whole


def _linear_operands(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """The input, the whole weight and the bias, if this call is a linear layer's product."""
    if function is functional.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        input, weight, bias, is_k_by_n = named["input"], named["weight"], named.get("bias"), False
    elif function is torch.addmm and len(args) == 3 and not kwargs:
        (bias, input, weight), is_k_by_n = args, True
    elif function in _MATMULS and not kwargs:
        (input, weight), bias, is_k_by_n = args, None, True
    else:
        return None
    if not isinstance(weight, QuantizedWeight) or weight.dim() != 2:
        return None
    weight = weight if weight.scheme.transposed == is_k_by_n else weight.t()
    has_plain_bias = bias is None or bias.shape == (weight.scheme.out_features,)
    is_product = weight.is_whole and has_plain_bias and not isinstance(input, QuantizedWeight)
    return (input, weight, bias) if is_product else None


def _is_move(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: Any) -> bool:
    return dtype in (None, weight.dtype) and device not in (None, weight.device)


def _copy_parts(target: Tensor, source: Tensor) -> bool:
    """Copy with no second rounding, if `source` is codes or a weight that is quantised alike."""
    if not _is_whole(target):
        return False
    if source.dtype == target.codes.dtype:
        target.codes.copy_(source)
        return True
    if not _is_whole(source) or source.scheme != target.scheme:
        return False
    if (source.input_order is None) != (target.input_order is None):
        return False
    for name in target.parts.keys() & source.parts.keys():
        target.parts[name].copy_(source.parts[name])
    return True


def _set_data(weight: Tensor, value: Tensor) -> None:
    """`weight.data = value`, which may change the weight's device, type and shape."""
    if not isinstance(weight, QuantizedWeight):
        weight.data = value.dequantize()
        return
    if value is weight:
        return
    if value.dtype == weight.codes.dtype:
        value = QuantizedWeight.of(weight.scheme, weight.parts | {"codes": value}, weight.dtype)
    elif not (_is_whole(value) and value.scheme.transposed == weight.scheme.transposed):
        if value.dim() != 2 or not value.numel() or value.itemsize == 1:
            raise ArgumentError(f"{weight!r} cannot take data that is {text_of(value)}")
        n, k = value.shape[:: -1 if weight.scheme.transposed else 1]
        scheme = replace(weight.scheme, out_features=n, in_features=k)
        floats = value.dequantize() if isinstance(value, QuantizedWeight) else value
        value, input_scale = QuantizedWeight.from_float(scheme, floats), weight.input_scale
        value.input_scale = None if input_scale is None else input_scale.to(value.device)
    weight.data = value
    for name in ("scheme", "is_whole", *PARTS):
        setattr(weight, name, getattr(value, name))


def _on_float_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Run `op` on dequantised weights, and quantise again those that it writes to."""
    products.warn_of_dequantizing(op.name())
    matrices: dict[int, Tensor] = {}
    stands_for: dict[int, QuantizedWeight] = {}

    def plain(weight: QuantizedWeight) -> Tensor:
        if id(weight.codes) not in matrices:
            matrices[id(weight.codes)] = _float_matrix(weight)
        view = matrices[id(weight.codes)].as_strided(*_layout(weight))
        stands_for[id(view)] = weight
        return view

    plain_args, plain_kwargs = tree_map_only(QuantizedWeight, plain, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for position, argument in enumerate(op._schema.arguments):
        if argument.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            for weight in tree_leaves(given):
                if isinstance(weight, QuantizedWeight):
                    matrix = matrices[id(weight.codes)]
                    written = QuantizedWeight.from_float(weight.scheme, matrix, weight.input_order)
                    for name, part in written.parts.items():
                        weight.parts[name].copy_(part)
                    portable.forget(weight.codes)
    return tree_map(lambda value: stands_for.get(id(value), value), result)
