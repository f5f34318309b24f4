"""Writes the tests' input programs as MLIR text, and makes data for their arguments.

A size is an integer, or a name such as "M" for one that is given at run time. Loop nests are
written as in einsum, with `k/128` for a block: "m k, n k, m k/128 -> m n".
"""

from dataclasses import dataclass
from itertools import count

import numpy as np

from fp8_iree.runtime.dtypes import NUMPY_TYPES

E4M3, E5M2 = "f8E4M3FN", "f8E5M2"
E4M3_FNUZ, E5M2_FNUZ, E4M3_B11 = "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ"
FORMATS = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E4M3_B11)
E3M2, E2M3, E2M1, E8M0 = "f6E3M2FN", "f6E2M3FN", "f4E2M1FN", "f8E8M0FNU"


@dataclass(frozen=True)
class Value:
    """A tensor, or with no shape a scalar. Operators emit arith ops on either."""

    function: "Function"
    name: str
    element: str
    shape: tuple | None = None

    @property
    def type(self):
        return type_text(self.shape, self.element)

    def like(self, other):
        return other if isinstance(other, Value) else self.function.constant(other, self.element)

    def apply(self, op, *others):
        names = ", ".join(each.name for each in (self, *map(self.like, others)))
        return self.function.emit(f"{op} {names} : {self.type}", self.element, self.shape)

    def cast(self, op, element, shape=None):
        shape = self.shape if shape is None else shape
        text = f"{op} {self.name} : {self.type} to {type_text(shape, element)}"
        return self.function.emit(text, element, shape)

    def to(self, element):
        if element == self.element:
            return self
        widens = NUMPY_TYPES[element].itemsize > NUMPY_TYPES[self.element].itemsize
        return self.cast("arith.extf" if widens else "arith.truncf", element)

    def scaled(self, op, scale, element):
        """`op` is "extf" or "truncf"."""
        types = f"{self.type}, {scale.type} to {type_text(self.shape, element)}"
        text = f"arith.scaling_{op} {self.name}, {scale.name} : {types}"
        return self.function.emit(text, element, self.shape)

    def compare(self, predicate, other):
        op = "arith.cmpi" if self.element.startswith("i") else "arith.cmpf"
        text = f"{op} {predicate}, {self.name}, {self.like(other).name} : {self.type}"
        return self.function.emit(text, "i1", self.shape)

    def select(self, chosen, other):
        text = f"arith.select {self.name}, {chosen.name}, {chosen.like(other).name} : {chosen.type}"
        return self.function.emit(text, chosen.element)

    def clamp(self, low, high):
        return self.apply("arith.maximumf", low).apply("arith.minimumf", high)

    def __add__(self, other):
        return self.apply("arith.addf", other)

    def __sub__(self, other):
        return self.apply("arith.subf", other)

    def __mul__(self, other):
        return self.apply("arith.mulf", other)

    def __truediv__(self, other):
        return self.apply("arith.divf", other)

    def __neg__(self):
        return self.apply("arith.negf")


def type_text(shape, element):
    if shape is None:
        return element
    sizes = ["?" if isinstance(size, str) else str(size) for size in shape]
    return f"tensor<{'x'.join([*sizes, element])}>"


def product(*factors):
    """In f32, from left to right."""
    total = factors[0].to("f32")
    for factor in factors[1:]:
        total = total * factor.to("f32")
    return total


class Function:
    def __init__(self, name, build):
        self.name = name
        self._lines, self._arguments, self._sizes = [], [], {}
        self._numbers = count()
        #: Text that goes before the function, and after the module.
        self.preamble, self.resources = "", {}
        results = build(self)
        self.results = results if isinstance(results, tuple) else (results,)

    def __str__(self):
        arguments = ", ".join(f"{value.name}: {value.type}" for value, _ in self._arguments)
        types = ", ".join(each.type for each in self.results)
        lines = [*self._lines, f"return {', '.join(each.name for each in self.results)} : {types}"]
        body = "\n  ".join(lines)
        return f"{self.preamble}func.func @{self.name}({arguments}) -> ({types}) {{\n  {body}\n}}\n"

    @property
    def roles(self):
        return [role for _, role in self._arguments]

    def inputs(self, sizes, integers, rng):
        """Small integers and powers of two, which any accumulator sums exactly; or random data."""
        arrays = []
        for value, role in self._arguments:
            shape = [sizes.get(size, size) for size in value.shape or ()]
            if role == "bits":
                dtype = NUMPY_TYPES[value.element]
                data = rng.bytes(dtype.itemsize * int(np.prod(shape)))
                arrays.append(np.frombuffer(data, dtype).reshape(shape).copy())
                continue
            if role in (E3M2, E2M3):  # the two spare bits must not matter
                data = rng.integers(-3, 4, shape) if integers else rng.standard_normal(shape) * 3
                codes = data.astype(np.float32).astype(NUMPY_TYPES[role]).view(np.uint8)
                arrays.append(codes | rng.integers(0, 4, shape, np.uint8) << 6)
                continue
            if role == "scale":
                data = 2.0 ** (
                    rng.integers(-2, 2, shape) if integers else rng.uniform(-2, 1, shape)
                )
            elif role in (None, *FORMATS):
                data = rng.integers(-3, 4, shape) if integers else rng.standard_normal(shape)
            else:
                data = np.broadcast_to(role, shape)
            element = role if role in FORMATS else value.element.replace("index", "i64")
            arrays.append(np.asarray(data, np.float64).astype(NUMPY_TYPES[element]))
        return arrays

    def emit(self, text, element, shape=None):
        value = Value(self, f"%v{next(self._numbers)}", element, shape and tuple(shape))
        self._lines.append(f"{value.name} = {text}")
        return value

    def argument(self, element, shape=None, role=None):
        """`role` is "scale", "bits", a number to pass, or the format of an i8 tensor's codes."""
        value = Value(self, f"%arg{len(self._arguments)}", element, shape)
        self._arguments.append((value, role))
        for dimension, size in enumerate(shape or ()):
            if isinstance(size, str) and size not in self._sizes:
                index = self.constant(dimension, "index")
                text = f"tensor.dim {value.name}, {index.name} : {value.type}"
                self._sizes[size] = self.emit(text, "index")
        return value

    def tensor(self, element, *shape):
        return self.argument(element, shape)

    def scale(self, *shape, element="f32"):
        return self.argument(element, shape, "scale")

    def bitcast_bytes(self, element, *shape):
        return self.argument("i8", shape, element).cast("tensor.bitcast", element)

    def bits(self, *shape, element="i8"):
        """Integers that may have any value."""
        return self.argument(element, shape, "bits")

    def nibbles(self, element, *shape, word="i8"):
        """Four-bit elements, from an argument that has them packed."""
        *outer, length = shape
        words = self.bits(*outer, length * 4 // int(word[1:]), element=word)
        sizes = ", ".join(self.size(each) for each in shape if isinstance(each, str))
        sizes = f"{{{sizes}}}" * bool(sizes)
        types = f"{words.type}{sizes} -> {type_text(shape, element)}{sizes}"
        return self.emit(f"iree_tensor_ext.bitcast {words.name} : {types}", element, shape)

    def codes(self, element, *shape):
        """A float tensor of any width, passed as docs/programs.md says."""
        if element == E2M1:
            return self.nibbles(element, *shape)
        if element in (E3M2, E2M3):
            stored = self.argument("i8", shape, element)
            return stored.cast("arith.trunci", "i6").cast("arith.bitcast", element)
        return self.tensor(element, *shape)

    def constant(self, value, element):
        literal = value if element.startswith("i") else f"{value:.9e}"
        return self.emit(f"arith.constant {literal} : {element}", element)

    def size(self, size):
        return self._sizes[size].name if isinstance(size, str) else str(size)

    def empty(self, element, shape):
        sizes = ", ".join(self.size(each) for each in shape if isinstance(each, str))
        return self.emit(f"tensor.empty({sizes}) : {type_text(shape, element)}", element, shape)

    def fill(self, value, element, shape):
        return self.named(
            "linalg.fill", [self.constant(value, element)], self.empty(element, shape)
        )

    def named(self, op, inputs, out):
        text = f"{op} ins({_typed(inputs)}) outs({_typed([out])}) -> {out.type}"
        return self.emit(text, out.element, out.shape)

    def matmul(self, a, b, nest="m k, n k -> m n", out="f32"):
        """`out` is the accumulator, or the type of one that starts at zero."""
        maps, _, shape = _nest(nest, [a, b], order="mnk")
        out = out if isinstance(out, Value) else self.fill(0, out, shape)
        return self.named(f"linalg.matmul indexing_maps = [{', '.join(maps)}]", [a, b], out)

    def map(self, nest, inputs, body):
        """An elementwise generic. `body` takes scalars and gives one."""
        return self._generic(nest, inputs, None, lambda *elements: body(*elements[:-1]))

    def each(self, value, body):
        loops = " ".join("abcd"[: len(value.shape)])
        return self.map(f"{loops} -> {loops}", [value], body)

    def sum(self, nest, inputs, body=product, out="f32"):
        return self.reduce(nest, inputs, lambda *each: each[-1] + body(*each[:-1]), out)

    def reduce(self, nest, inputs, body, out="f32"):
        """`body` also takes the running value."""
        out = out if isinstance(out, Value) else self.fill(0, out, _nest(nest, inputs)[2])
        return self._generic(nest, inputs, out, body)

    def _generic(self, nest, inputs, out, body):
        maps, kinds, shape = _nest(nest, inputs)
        elements = [Value(self, f"%e{next(self._numbers)}", each.element) for each in inputs]
        running = Value(self, f"%e{next(self._numbers)}", out and out.element)
        outer, self._lines = self._lines, []
        result = body(*elements, running)
        inner, self._lines = self._lines, outer
        out = out or self.empty(result.element, shape)
        arguments = [f"{each.name}: {each.type}" for each in elements]
        lines = [
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], iterator_types = [{kinds}]}}",
            f"ins({_typed(inputs)}) outs({_typed([out])}) {{",
            f"^bb0({', '.join(arguments)}, {running.name}: {out.element}):",
            *inner,
            f"linalg.yield {result.name} : {result.type} }} -> {out.type}",
        ]
        return self.emit("\n    ".join(lines), out.element, out.shape)

    def index(self, loop):
        return self.emit(f"linalg.index {loop} : index", "index")

    def extract(self, tensor, *indices):
        where = ", ".join(each.name for each in indices)
        return self.emit(f"tensor.extract {tensor.name}[{where}] : {tensor.type}", tensor.element)

    def expand(self, value, *groups):
        """Each dimension becomes a group of sizes."""
        shape = [size for group in groups for size in group]
        text = (
            f"tensor.expand_shape {value.name} {_numbered(groups)} "
            f"output_shape [{', '.join(map(self.size, shape))}] "
            f": {value.type} into {type_text(shape, value.element)}"
        )
        return self.emit(text, value.element, shape)

    def collapse(self, value, *groups):
        """The inverse of `expand`. A product with a name in it becomes the name "product"."""
        shape = [_product(group) for group in groups]
        text = (
            f"tensor.collapse_shape {value.name} {_numbered(groups)} "
            f": {value.type} into {type_text(shape, value.element)}"
        )
        result = self.emit(text, value.element, shape)
        if "product" in shape:
            index = self.constant(shape.index("product"), "index")
            text = f"tensor.dim {result.name}, {index.name} : {result.type}"
            self._sizes["product"] = self.emit(text, "index")
        return result

    def slice(self, value, offsets, shape):
        offsets = [each.name if isinstance(each, Value) else str(each) for each in offsets]
        text = (
            f"tensor.extract_slice {value.name}[{', '.join(offsets)}] "
            f"[{', '.join(map(self.size, shape))}] {[1] * len(shape)} "
            f": {value.type} to {type_text(shape, value.element)}"
        )
        return self.emit(text, value.element, shape)

    def concat(self, dimension, *values):
        shape = list(values[0].shape)
        shape[dimension] = sum(value.shape[dimension] for value in values)
        types = f"({', '.join(value.type for value in values)})"
        text = f"tensor.concat dim({dimension}) {', '.join(value.name for value in values)}"
        element = values[0].element
        return self.emit(f"{text} : {types} -> {type_text(shape, element)}", element, shape)


def module_text(functions):
    blobs = {name: data for each in functions for name, data in each.resources.items()}
    entries = ", ".join(f'{name}: "0x40000000{data.hex()}"' for name, data in blobs.items())
    resources = f"{{-# dialect_resources: {{ builtin: {{ {entries} }} }} #-}}\n" * bool(blobs)
    return "\n".join(map(str, functions)) + resources


def _product(sizes):
    if len(sizes) > 1 and any(isinstance(size, str) for size in sizes):
        return "product"
    return sizes[0] if len(sizes) == 1 else int(np.prod(sizes))


def _numbered(groups):
    numbers = count()
    return [[next(numbers) for _ in group] for group in groups]


def _typed(values):
    return f"{', '.join(v.name for v in values)} : {', '.join(v.type for v in values)}"


def _nest(nest, inputs, order=None):
    """The indexing maps, the iterator types, and the result's shape."""
    *read, written = (each.split() for each in nest.replace("->", ",").split(","))
    sizes = {
        loop: size
        for loops, value in zip(read, inputs, strict=True)
        for loop, size in zip(loops, value.shape or (), strict=True)
        if loop.isalpha()
    }
    # A loop that no input spans is written with its size: "n=128".
    sizes |= {each[0]: int(each[2:]) for each in written if "=" in each}
    written = [each.partition("=")[0] for each in written]
    loops = list(order or dict.fromkeys([*written, *sizes]))
    maps = [
        f"affine_map<({', '.join(loops)}) -> ({', '.join(each).replace('/', ' floordiv ')})>"
        for each in (*read, written)
    ]
    kinds = ", ".join('"parallel"' if loop in written else '"reduction"' for loop in loops)
    return maps, kinds, tuple(sizes[loop] for loop in written)
