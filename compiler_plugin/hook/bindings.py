"""Finds where a dispatch's tensors lie in its bindings."""

from __future__ import annotations

import math
from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.hook import scalars
from compiler_plugin.hook.scalars import Recomputer, Unfit
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Int, Val, as_val
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.formats import CHUNK_BYTES

SUBSPAN = "hal.interface.binding.subspan"
LOAD = "iree_tensor_ext.dispatch.tensor.load"
STORE = "iree_tensor_ext.dispatch.tensor.store"


@dataclass(frozen=True)
class Place:
    """A contiguous tensor in a binding, which may hold others too."""

    subspan: ir.Operation
    #: The tensor's byte offset in the binding, as a sum of products.
    offset: list[list[Int]]

    @staticmethod
    def of(access: ir.Operation) -> Place:
        """The place that a load reads, or a store writes.

        Raises `Unfit` if no kernel can use it.
        """
        tensor = access.result if access.name == LOAD else access.operands[0]
        subspan = access.operands[0 if access.name == LOAD else 1].owner.operation
        *_, dimensions, offsets, sizes, strides = ops.operand_groups(access)
        if is_packed(tensor.type):
            raise Unfit(f"{tensor.type} reaches the dispatch as that, and not as bytes")
        whole = _mixed(_tensor_type(subspan).shape, dimensions)
        offsets = _mixed(access.attributes["static_offsets"], offsets)
        sizes = _mixed(access.attributes["static_sizes"], sizes)
        strides = _mixed(access.attributes["static_strides"], strides)

        first = next((n for n, size in enumerate(sizes) if not scalars.is_same(size, 1)), 0)
        pairs = [*zip(sizes[first + 1 :], whole[first + 1 :], strict=True)]
        if not all(scalars.is_same(*pair) for pair in pairs + [(stride, 1) for stride in strides]):
            raise Unfit(f"{tensor.type} is a slice whose rows are not next to each other")

        width = ceil_div(tensor.type.element_type.width, 8)
        offset: list[list[Int]] = [[Val(operand)] for operand in ops.operand_groups(subspan)[0]]
        offset += [[start, *whole[n + 1 :], width] for n, start in enumerate(offsets)]
        base = subspan.attributes["alignment"].value if "alignment" in subspan.attributes else 1
        if math.gcd(base, *map(_known_factor, offset)) % CHUNK_BYTES:
            raise Unfit(f"{tensor.type} may not start at a multiple of {CHUNK_BYTES} bytes")
        return Place(subspan, [term for term in offset if _known_factor(term)])

    def overwrites(self, other: Place) -> bool:
        """Whether this is a result that is tied to the input `other`."""
        return bool(self.subspan == other.subspan)

    def starts_with(self, other: Place) -> bool:
        """Whether this tensor's offset is sure to equal that of `other`."""
        mine, theirs = ([factor for term in p.offset for factor in term] for p in (self, other))
        return len(mine) == len(theirs) and all(map(scalars.is_same, mine, theirs))

    def bind(self, stand_in: ir.Operation) -> None:
        """Point a kernel's own subspan, of which it takes only the address, at this tensor."""
        for name, value in ops.attributes_of(self.subspan).items():
            if name != "operandSegmentSizes":
                stand_in.attributes[name] = value
        for address in ops.users(stand_in.result) if self.offset else ():
            with ops.before(address):
                recompute = Recomputer()
                moved = Val(ops.copy(address, [stand_in.result]).result)
                for term in self.offset:
                    factors = [Val(recompute(n.raw)) if isinstance(n, Val) else n for n in term]
                    moved += as_val(tensors.product(factors), "index")
            ops.replace(address, [moved.raw])


def load_nibbles_as_bytes(function: ir.Operation) -> None:
    """Load four-bit tensors as bytes, and bitcast them back.

    IREE packs such a tensor as the kernels read one, but the passes must see its bytes.
    """
    for load in ops.walk(function, LOAD):
        subspan, type = load.operands[0].owner.operation, load.result.type
        whole = _tensor_type(subspan)
        is_whole = type == whole and len(ops.users(subspan.result)) == 1
        in_pairs = is_whole and type.rank and type.shape[-1] > 0 and type.shape[-1] % 2 == 0
        if in_pairs and is_packed(type) and type.element_type.width == 4:
            shape = [*type.shape[:-1], type.shape[-1] // 2]
            stored = ir.RankedTensorType.get(shape, ops.type_named("i8"))
            wrapped = str(subspan.result.type).replace(str(type), str(stored))
            subspan.result.set_type(ir.Type.parse(wrapped))
            load.attributes["static_sizes"] = ir.DenseI64ArrayAttr.get(shape)
            load.result.set_type(stored)
            with ir.InsertionPoint.after(load), load.location:
                sizes = _mixed(type.shape, ops.operand_groups(load)[3])
                uses = ops.uses(load.result)
                ops.redirect(uses, tensors.bitcast(load.result, sizes, str(type.element_type)))


def is_packed(type: ir.Type) -> bool:
    """Whether this is a tensor whose elements IREE stores in less than a byte."""
    return isinstance(type, ir.RankedTensorType) and 1 < getattr(type.element_type, "width", 8) < 8


def _tensor_type(subspan: ir.Operation) -> ir.Type:
    """The tensor type in a subspan's `dispatch.tensor`, which the Python bindings only print."""
    return ir.Type.parse(str(subspan.result.type).partition(":")[2].removesuffix(">"))


def _mixed(static: list[int], dynamic: list[ir.Value]) -> list[Int]:
    remaining = iter(dynamic)
    return [Val(next(remaining)) if size < 0 else size for size in static]


def _known_factor(product: list[Int]) -> int:
    return math.prod(map(scalars.known_factor, product))
