"""The CPU's kernel for a matmul with few rows, or with a number of them that is not known.

With few rows, widening the weights in memory takes far longer than multiplying by them. This kernel
reads their codes where they are, and widens them in registers. Each sum is kept as a vector of
partial sums along K, so a row's result does not depend on the rows around it.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from iree.compiler import ir
from iree.compiler.dialects import vector

from compiler_plugin.dialects import decoding, evaluation, indexed, scaling
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.ir import casts, dispatching, ops, tensors
from compiler_plugin.ir.control import loop
from compiler_plugin.ir.expressions import Expr, Load
from compiler_plugin.ir.values import (
    Int,
    Val,
    apply,
    as_val,
    ceil_div,
    clamped,
    constant,
    minimum,
    vector_of,
    vector_type,
)
from compiler_plugin.spec.formats import INTEGERS, MINIFLOATS, Minifloat, Specials, packing
from compiler_plugin.spec.tensors import MN, Indexing, block_along
from compiler_plugin.targets import Cpu, iree_attributes

#: The attribute of a module that `iree-compile` never gets with its default of narrowing f64.
#: That narrows a kernel's code but not its buffers, so no other module gets a kernel in f64.
KEEPS_F64 = "fp8.keeps_f64"
#: The elements of K in one step of the loop: a 512-bit vector of f32.
_STEP = 16
_WORKGROUP_COLUMNS = 64
#: The rows and the columns whose sums are in registers together, for whole tiles and for the rows
#: that are left over. Only AVX-512 has 32 wide registers.
_WIDE_TILES, _NARROW_TILES = ((8, 2), (1, 4)), ((4, 1), (1, 2))
#: The CPUs that widen f16 in one instruction.
_WITH_F16C = ("x86-64-v3", "x86-64-v4")
#: The most rows of a static shape that get this kernel.
_FEW_ROWS = 16
_PLAIN_SPECIALS = (Specials.FN, Specials.NONE)
_NO_PIPELINE = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"


def applies(matmul: ScaledMatmul) -> bool:
    """Whether the weights are K-major narrow codes, in rows and blocks of whole steps."""
    rhs, (m, n, k) = matmul.rhs, map(matmul.static_size, "mnk")
    format = MINIFLOATS.get(name := str(rhs.data.type)) or INTEGERS.get(name)
    is_in_bytes = format and format.width <= 8 and rhs.data.source.type.element_type.width == 8
    is_k_major = [dim.axis for dim in rhs.data.index[-2:]] == ["n", "k"]
    blocks = [block_along(part.index, "k") or _STEP for part in (rhs.scale, rhs.zero) if part]
    is_whole = n and k and not any(size % _STEP for size in (k, *blocks))
    is_few = m is None or 0 < m <= _FEW_ROWS or matmul.groups
    return bool(is_in_bytes and is_k_major and is_whole and is_few) and matmul.result_axes == "mn"


def sums(
    module: ir.Operation, matmul: ScaledMatmul, rows: Load, rhs: Operand, cpu: Cpu
) -> ir.Value:
    """Build the M x N sums of widened `rows` and dense weights, in the type of the rows."""
    element = str(rows.type)
    inputs = {"rows": rows, "codes": rhs.data}
    if rhs.scale and element != "i32":
        scale = scaling.plain_product(decoding.scale_factors(rhs.scale), element)
        inputs["scale"] = _table(matmul, scale)
    if rhs.zero:
        inputs["zero"] = _table(matmul, decoding.number(rhs.zero, _centred_type(element)))
    if matmul.groups:
        inputs["ends"] = matmul.groups.bounds
    sizes = {axis: matmul.static_size(axis) for axis in "g" * bool(matmul.groups) + "mnk"}
    kernel = _Kernel(inputs, sizes, element, cpu)

    symbols = ir.SymbolTable(module)
    name = next(name for number in count() if (name := f"fp8_cpu_{number}") not in symbols)
    with ir.InsertionPoint.at_block_begin(ops.body(module)):
        kernel.define(name)
    return kernel.dispatch(name, matmul)


def _centred_type(element: str) -> str:
    return "i32" if element == "i32" else "f32"


def _table(matmul: ScaledMatmul, value: Expr) -> Load:
    """Build a tensor of a scale's or a zero point's values, so that the kernel decodes none."""
    index = tuple(sorted(indexed.common_blocks([value]), key=lambda dim: "gnk".index(dim.axis)))
    (table,) = evaluation.evaluate([(value, index)], index, matmul.shape(index))
    return indexed.load(table, index)


@dataclass(frozen=True)
class _Buffer:
    """A tensor, as the kernel sees it."""

    memref: Val
    index: Indexing

    def _place(self, at: dict[str, Int]) -> list[Val]:
        return [as_val(at[dim.axis] // dim.block, "index") for dim in self.index]

    def element(self, **at: Int) -> Val:
        type = self.memref.type.element_type
        return apply("memref.load", self.memref, *self._place(at), type=type)

    def vector(self, length: int, **at: Int) -> Val:
        type = ir.VectorType.get([length], self.memref.type.element_type)
        return apply("vector.load", self.memref, *self._place(at), type=type)

    def store(self, value: Val, **at: Int) -> None:
        ops.create(
            "memref.store", [operand.raw for operand in (value, self.memref, *self._place(at))]
        )


@dataclass(frozen=True)
class _Kernel:
    """A workgroup computes some columns, for all the rows or for those of one group."""

    inputs: dict[str, Load]
    #: Each axis's size, or `None` where the kernel gets it as a constant.
    sizes: dict[str, int | None]
    element: str
    cpu: Cpu

    @property
    def _dynamic_axes(self) -> list[str]:
        return [axis for axis, size in self.sizes.items() if size is None]

    def _sizes_with(self, dynamic: list[Val]) -> dict[str, Int]:
        given = iter(dynamic)
        return {axis: next(given) if size is None else size for axis, size in self.sizes.items()}

    def _grid(self, dynamic: list[Val]) -> tuple[Int, Int, Int]:
        sizes = self._sizes_with(dynamic)
        return ceil_div(sizes["n"], _WORKGROUP_COLUMNS), sizes.get("g", 1), 1

    def dispatch(self, name: str, matmul: ScaledMatmul) -> ir.Value:
        workload = [as_val(matmul.size(axis), "index") for axis in self._dynamic_axes]
        shape, words = matmul.shape(MN), [size.to("i32") for size in workload]
        inputs = [(read.source, tensors.shape_of(read.source)) for read in self.inputs.values()]
        result = tensors.tensor_type(shape, ops.type_named(self.element)), shape
        return dispatching.dispatch([name, name], workload, words, inputs, [result])[0]

    def define(self, name: str) -> None:
        """Build the executable, as a source that IREE compiles for whichever CPU it is given."""
        layout = iree_attributes.pipeline_layout(len(self._dynamic_axes), len(self.inputs), 1)
        source = ops.create(
            "hal.executable.source", regions=1, sym_name=name, sym_visibility="private"
        )
        with ops.inside(source.regions[0]):
            dispatching.export(name, layout, len(self._dynamic_axes), self._grid)
            inner = ops.create("builtin.module", regions=1)
            ops.create("hal.executable.source_end")
        info = ir.Attribute.parse(_NO_PIPELINE)
        with ops.inside(dispatching.function(inner, name, translation_info=info).regions[0]):
            self._compute(*self._receive(layout))
            ops.create("func.return")

    def _receive(self, layout: ir.Attribute) -> tuple[dict[str, _Buffer], dict[str, Int]]:
        words = range(len(self._dynamic_axes))
        sizes = self._sizes_with([dispatching.constant(layout, number) for number in words])
        specs = {name: (read.index, str(read.type)) for name, read in self.inputs.items()}
        specs["codes"] = indexed.spec(self.inputs["codes"]).stored_indexing, "i8"
        specs["sums"] = MN, self.element
        buffers = {}
        for number, (name, (index, element)) in enumerate(specs.items()):
            shape = [ceil_div(sizes[dim.axis], dim.block) for dim in index]
            buffers[name] = _Buffer(dispatching.binding(layout, number, element, shape), index)
        return buffers, sizes

    def _compute(self, buffers: dict[str, _Buffer], sizes: dict[str, Int]) -> None:
        across, group = (_workgroup_id(dimension) for dimension in range(2))
        start, end = as_val(0), as_val(sizes["m"])
        if "ends" in buffers:
            # A group ends at its offset, or where an earlier one did if that is later.
            with loop(0, group + 1, carry=(start, start)) as earlier:
                _, before = earlier.carry
                earlier.carry = (
                    before,
                    clamped(buffers["ends"].element(g=earlier.index), before, end),
                )
            start, end = earlier.carry
        first = across * _WORKGROUP_COLUMNS
        last = minimum(first + _WORKGROUP_COLUMNS, sizes["n"])
        whole, single = _WIDE_TILES if self.cpu.model == "x86-64-v4" else _NARROW_TILES
        middle = end - (end - start) % whole[0]
        for (height, width), rows in ((whole, (start, middle)), (single, (middle, end))):
            with loop(*rows, height) as m, loop(first, last, width) as n:
                # Past the edge, a tile computes the last column again.
                columns = [minimum(n.index + place, last - 1) for place in range(width)]
                self._tile(buffers, group, [m.index + place for place in range(height)], columns)

    def _tile(
        self, buffers: dict[str, _Buffer], group: Val, rows: list[Val], columns: list[Val]
    ) -> None:
        lanes = _STEP // 2 if self.element == "f64" else _STEP
        zeros = (constant(0, vector_type(lanes, self.element)),) * (len(rows) * len(columns))
        with loop(0, self.sizes["k"] or 0, _STEP, carry=zeros) as step:
            weights = [self._weights(buffers, g=group, n=n, k=step.index) for n in columns]
            for lane in range(0, _STEP, lanes):
                pieces = [weight.slice(lane, lanes) for weight in weights]
                inputs = (buffers["rows"].vector(lanes, m=m, k=step.index + lane) for m in rows)
                pairs = ((x, piece) for x in inputs for piece in pieces)
                step.carry = tuple(map(_multiply_add, step.carry, pairs))
        places = [(m, n) for m in rows for n in columns]
        for (m, n), partial in zip(places, step.carry, strict=True):
            buffers["sums"].store(_total(partial), m=m, n=n)

    def _weights(self, buffers: dict[str, _Buffer], **at: Int) -> Val:
        """One step of a column's `(code - zero) * scale`."""
        name = str(self.inputs["codes"].type)
        codes = buffers["codes"].vector(_STEP // packing(name), **at)
        if packing(name) == 2:
            twice = vector.shuffle(codes.raw, codes.raw, [lane // 2 for lane in range(_STEP)])
            codes = Val(twice).to("i16") >> vector_of(
                [as_val(0, "i16"), as_val(4, "i16")] * (_STEP // 2)
            )
        if name in MINIFLOATS:
            format = MINIFLOATS[name]
            has_shortcut = self.cpu.model in _WITH_F16C and format.specials in _PLAIN_SPECIALS
            values = (_through_f16 if has_shortcut else casts.decode)(codes, format)
        else:
            spare, words = 32 - INTEGERS[name].width, codes.to("i32")
            shift = "arith.shrsi" if INTEGERS[name].is_signed else "arith.shrui"
            values = apply(shift, words << spare, words.like(spare))
            values = values if self.element == "i32" else values.cast("arith.sitofp", "f32")
        if "zero" in buffers:
            values -= _repeated(buffers["zero"].element(**at))
        values = values.to(self.element)
        return values * _repeated(buffers["scale"].element(**at)) if "scale" in buffers else values


def _through_f16(codes: Val, format: Minifloat) -> Val:
    """The f32 of each code, in fewer steps. As an f16, its bits are off only by a power of two."""
    shift, at_top = 10 - format.mantissa_bits, codes.to("i16") << 16 - format.width
    extended = apply("arith.shrsi", at_top, at_top.like(16 - format.width - shift))
    bits = extended & (0x8000 | format.sign_bit - 1 << shift)
    if format.specials is Specials.FN:
        # Adding one to the magnitude carries only from the NaN's, and then fills the exponent.
        bits |= (bits + (1 << shift)) & 0x4000
    return bits.bitcast("f16").to("f32") * 2.0 ** (15 - format.bias)


def _workgroup_id(dimension: int) -> Val:
    number, index = ops.integer_attribute(dimension, "index"), ops.type_named("index")
    return apply("hal.interface.workgroup.id", type=index, dimension=number).to("i32")


def _repeated(scalar: Val) -> Val:
    return apply("vector.broadcast", scalar, type=ir.VectorType.get([_STEP], scalar.type))


def _multiply_add(addend: Val, factors: tuple[Val, Val]) -> Val:
    """`vector.fma` is fused only on a CPU that has the instruction."""
    a, b = factors
    return apply("vector.fma", a, b, addend) if addend.is_float else a * b + addend


def _total(partial: Val) -> Val:
    """Add up a vector's elements, as a tree."""
    while (half := partial.type.shape[0] // 2) > 0:
        partial = partial.slice(0, half) + partial.slice(half, half)
    return partial.elements()[0]
