"""Tensors of four-bit elements to and from the words that hold them, low bits first."""

from iree.compiler import ir
from iree.compiler.dialects import linalg

from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.values import Val, apply


def unpack(words: ir.Value, element: str) -> ir.Value:
    """A tensor whose rows are longer by the number of elements in a word."""
    shape, width = tensors.shape_of(words), words.type.element_type.width
    rank, count = len(shape), width // 4

    def compute(elements: list[Val]) -> list[Val]:
        shift = Val(linalg.IndexOp(rank).result).to(f"i{width}") * 4
        return [(elements[0].bitcast(f"i{width}") >> shift).to("i4").bitcast(element)]

    whole = ir.AffineMap.get_identity(rank + 1)
    outer = ir.AffineMap.get(rank + 1, 0, list(whole.results)[:-1])
    empty = tensors.empty([*shape, count], ops.type_named(element))
    (codes,) = tensors.generic([(words, outer)], [(empty, whole)], compute)
    if not rank:
        return codes
    type = tensors.tensor_type([*shape[:-1], shape[-1] * count], ops.type_named(element))
    groups = [*([each] for each in range(rank - 1)), [rank - 1, rank]]
    return ops.create("tensor.collapse_shape", [codes], [type], reassociation=groups).result


def pack(codes: ir.Value, word: str) -> ir.Value:
    """The inverse of `unpack`. Rows must fill whole words."""
    shape, width = tensors.shape_of(codes), ops.type_named(word).width
    rank, count = len(shape), width // 4
    if ops.element_name(codes) == "i4":  # which IREE itself stores so
        return tensors.bitcast(codes, [*shape[:-1], shape[-1] // count], word)
    shape[-1] //= count

    def compute(_: list[Val]) -> list[Val]:
        *outer, last = (Val(linalg.IndexOp(loop).result) for loop in range(rank))
        total = None
        for place in range(count):
            index = [*outer, last * count + place]
            code = apply("tensor.extract", Val(codes), *index, type=codes.type.element_type)
            bits = code.bitcast("i4").to(f"i{width}") << 4 * place
            total = bits if total is None else total | bits
        assert total is not None
        return [total.bitcast(word)]

    empty = tensors.empty(shape, ops.type_named(word))
    return tensors.generic([], [(empty, ir.AffineMap.get_identity(rank))], compute)[0]
