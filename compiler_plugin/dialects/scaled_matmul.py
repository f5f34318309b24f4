"""`fp8.scaled_matmul`: what to compute, never how. docs/fp8-ops.md gives its written form.

Passes read the op into a `ScaledMatmul`, change that value, and build it back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin import formats
from compiler_plugin.dialects import computation, maxima
from compiler_plugin.dialects.computation import Computation, require
from compiler_plugin.dialects.computation import Result as Result
from compiler_plugin.errors import CompileError
from compiler_plugin.formats import ELEMENT_BYTES, INTEGERS, packing, storage_type
from compiler_plugin.ir import expressions, ops, tensors
from compiler_plugin.ir.expressions import Accumulator, Apply, Expr, Load, Position, is_op
from compiler_plugin.ir.values import Int, ceil_div
from compiler_plugin.planning import problem
from compiler_plugin.planning.config import KernelConfig, Variant
from compiler_plugin.planning.problem import (
    AXES,
    BATCHED_AXES,
    Dim,
    G,
    Grouping,
    Indexing,
    Problem,
    TensorSpec,
)

NAME = "fp8.scaled_matmul"
#: On a `linalg.generic`: the matmul that is raised from it accumulates in the fast mode.
FAST_MARK = "fp8.fast_accumulation"
#: Internal. The second right operand's tensors come before the inputs, and its sum after the first.
PAIRED = "paired"
SPARSE_K_RULE = f"with a sparse operand, K must be a multiple of {problem.SPARSE_MULTIPLE}"

_AXES_OF = {"lhs": "mk", "rhs": "nk"}
#: An operand's optional tensors, in their written order, and the formats that each may have.
_PARTS = {"scale": formats.SCALE_FORMATS, "zero": formats.ZERO_FORMATS, "metadata": ("i8",)}
_GROUPINGS = ("offsets", "counts")
_FREE_OPS = ("arith.constant", "arith.bitcast", "math.absf")
_SLOW_OP_COST = 12
#: As `saturate` leaves it, less the clamp that goes away.
_BLOCK_DIVISION_COST = 4


def load(source: ir.Value, indexing: Indexing, element: ir.Type | None = None) -> Load:
    """A tensor as the op indexes it. `element` is the format of the codes in an integer tensor."""
    return Load(ops.element_of(source.type) if element is None else element, source, indexing)


def spec(read: Load) -> TensorSpec:
    return TensorSpec.of(str(read.type), read.index)


@dataclass(frozen=True)
class Operand:
    """Stands for `(data - zero) * scale`. Each part's type is its format."""

    data: Load
    #: These have any block shape: it is given by the indexing.
    scale: Load | None = None
    zero: Load | None = None
    #: For a 2:4 sparse operand: where in each four along K the two codes of `data` lie.
    metadata: Load | None = None

    @property
    def parts(self) -> list[Load]:
        return [self.data, *filter(None, (self.scale, self.zero, self.metadata))]

    def with_each(self, change: Callable[[Load], Load]) -> Operand:
        optional = (self.scale, self.zero, self.metadata)
        return Operand(change(self.data), *(each and change(each) for each in optional))

    @property
    def is_integer(self) -> bool:
        """Whether it can be summed in i32, once its scale is set aside."""
        parts = [self.data, *filter(None, [self.zero])]
        is_uniform = not self.zero or problem.block_along(self.zero.index, "k") is None
        return is_uniform and all(str(each.type) in INTEGERS for each in parts)


@dataclass(frozen=True)
class Groups:
    grouping: Grouping
    #: An i32 for each group.
    bounds: Load


def fits_i32(lhs: Operand, rhs: Operand, k: int | None) -> bool:
    """Whether a sum that is asked for as a float can be taken in i32, and never overflow."""
    if k is None or not all(each.is_integer and not each.scale for each in (lhs, rhs)):
        return False
    left, right = (
        sum(INTEGERS[str(read.type)].largest_magnitude for read in (each.data, each.zero) if read)
        for each in (lhs, rhs)
    )
    return k * left * right < 2**31


@dataclass(frozen=True)
class ScaledMatmul(Computation):
    noun = "matmul"

    lhs: Operand
    rhs: Operand
    results: tuple[Result, ...]
    accumulate: str = "precise"
    #: What `select` chose. At run time the first kernel that applies is used.
    kernels: tuple[Variant, ...] = ()
    #: What was done to the operands on the way here that costs time, for the user to hear about.
    notes: tuple[str, ...] = ()
    #: The type of the epilogue's `Accumulator`: see `Problem.sum_type`.
    sum_type: str = "f32"
    #: From `merge`: a second right operand, with the formats and the layout of the first.
    twin: Operand | None = None
    groups: Groups | None = None

    @property
    def axes(self) -> Sequence[str]:
        return BATCHED_AXES if any(spec(each).stack for each in self._sized) else AXES

    @property
    def result_axes(self) -> str:
        """Those that a result is indexed by."""
        shares_rows = self.groups and self.groups.grouping.kind == "offsets"
        return "gmn" if "g" in self.axes and not shares_rows else "mn"

    @property
    def _bounds(self) -> list[Load]:
        return [self.groups.bounds] if self.groups else []

    @property
    def _sized(self) -> list[Load]:
        """The tensors that give the axes their sizes."""
        return [self.lhs.data, self.rhs.data, *self._bounds]

    @property
    def operands(self) -> list[Load]:
        optional = (getattr(side, part) for part in _PARTS for side in (self.lhs, self.rhs))
        twin = self.twin.parts if self.twin else []
        sides = [self.lhs.data, self.rhs.data, *filter(None, optional)]
        return [*sides, *self._bounds, *twin, *self.inputs]

    @property
    def weights(self) -> int:
        return 2 if self.twin else 1

    def _dimension(self, axis: str) -> tuple[ir.Value, int, int]:
        """An operand dimension that spans `axis`, and how many codes an element of it holds.

        One that is not packed is preferred, as only it can show an odd size; then a static one.
        """
        spans = [
            (data.source, dimension, dim.block)
            for data in self._sized
            for dimension, dim in enumerate(spec(data).stored_indexing)
            if dim.axis == axis
        ]
        return min(spans, key=lambda s: (s[2], tensors.static_shape(s[0])[s[1]] is None))

    def static_size(self, axis: str) -> int | None:
        source, dimension, codes = self._dimension(axis)
        size = tensors.static_shape(source)[dimension]
        return size and size * codes

    def size(self, axis: str) -> Int:
        source, dimension, codes = self._dimension(axis)
        return tensors.size_of(source, dimension) * codes

    def transposed(self) -> ScaledMatmul:
        """The same results, with the operands, and so M and N, exchanged."""

        def flip(read: Load) -> Load:
            return replace(read, index=problem.transpose(read.index))

        def flip_leaf(node: Expr) -> Expr:
            if isinstance(node, Position):
                return replace(node, where=problem.OTHER_AXIS[node.where])
            if isinstance(node, Apply) and node.name == maxima.NAME:
                return maxima.over(node, problem.transpose(maxima.block_of(node)))
            return flip(node) if isinstance(node, Load) else node

        lhs, rhs = self.rhs.with_each(flip), self.lhs.with_each(flip)
        values = expressions.rewrite(self.epilogue, flip_leaf)
        indexings = [problem.transpose(result.indexing) for result in self.results]
        results = tuple(map(Result, values, indexings))
        groups = self.groups and replace(self.groups, grouping=self.groups.grouping.transposed())
        return replace(self, lhs=lhs, rhs=rhs, results=results, groups=groups)

    @property
    def problem(self) -> Problem:
        return Problem(
            m=self.static_size("m"),
            n=self.static_size("n"),
            k=self.static_size("k"),
            lhs=spec(self.lhs.data),
            rhs=spec(self.rhs.data),
            lhs_scale=spec(self.lhs.scale) if self.lhs.scale else None,
            rhs_scale=spec(self.rhs.scale) if self.rhs.scale else None,
            inputs=tuple(map(spec, self.inputs)),
            results=tuple(each.spec for each in self.results if each.is_matrix),
            precise=self.accumulate == "precise",
            epilogue_cost=_cost(self.epilogue),
            lhs_zero=spec(self.lhs.zero) if self.lhs.zero else None,
            rhs_zero=spec(self.rhs.zero) if self.rhs.zero else None,
            sum_type=self.sum_type,
            weights=self.weights,
            maxima=tuple(dict.fromkeys(map(maxima.block_of, maxima.within(self.epilogue)))),
            g=self.static_size("g") if "g" in self.axes else 1,
            grouping=self.groups.grouping if self.groups else None,
        )

    def build(self) -> ir.Operation:
        def describe(operand: Operand) -> dict[str, object]:
            side = {"format": operand.data.type, "map": affine_map(operand.data.index, self.axes)}
            for part in _PARTS:
                if read := getattr(operand, part):
                    side[part] = affine_map(read.index, self.axes)
                    if read.type != ops.element_of(read.source.type):
                        side[f"{part}_format"] = read.type
            return side

        inputs = self.inputs
        optional = {
            "kernels": list(map(_describe_variant, self.kernels)),
            "notes": self.notes,
            PAIRED: bool(self.twin),
            "groups": self.groups and self.groups.grouping.kind,
        }
        op = ops.create(
            NAME,
            [each.source for each in self.operands],
            self.result_types(),
            # MLIR's inliner crashes on an unregistered op with exactly one region.
            regions=2,
            lhs=describe(self.lhs),
            rhs=describe(self.rhs),
            input_maps=[affine_map(each.index, self.axes) for each in inputs],
            result_maps=[affine_map(each.indexing, self.axes) for each in self.results],
            accumulate=self.accumulate,
            **{name: value for name, value in optional.items() if value},
        )
        computation.build_epilogue(op, [*_sums(self.sum_type, self.twin), *inputs], self.epilogue)
        return op

    @staticmethod
    def read(op: ir.Operation) -> ScaledMatmul:
        """The op as a value. This is also its verifier."""
        try:
            matmul = _read(op)
            _verify_shapes(matmul, op)
        except CompileError as error:
            raise ops.error_at(op, f"{NAME}: {error}") from None
        return matmul


def _cost(epilogue: Sequence[Expr]) -> int:
    """About how many instructions an element takes. What a block computes once is not counted."""

    def cost(node: Apply) -> int:
        if node.name == "arith.divf" and maxima.within(node.operands[1:]):
            return _BLOCK_DIVISION_COST
        if node.name == "arith.divf" and any(
            is_op(e, "math.exp") for e in node.operands[1].operands
        ):
            return 0  # `streamline` makes one slow op of a sigmoid
        is_slow = node.name.startswith(("math.", "arith.div"))
        return 0 if node.name in _FREE_OPS else 1 + _SLOW_OP_COST * is_slow

    spans = maxima.spans(epilogue)
    return sum(cost(each) for each in spans if isinstance(each, Apply) and max(spans[each]) <= 1)


def accumulator(sum_type: str = "f32", number: int = 0) -> Expr:
    return Accumulator(ops.type_named(sum_type), number)


def _sums(sum_type: str, twin: Operand | None) -> list[Expr]:
    return [accumulator(sum_type, number) for number in range(2 if twin else 1)]


def affine_map(indexing: Indexing, axes: Sequence[str] = AXES) -> ir.AffineMap:
    dims = [ir.AffineDimExpr.get(axes.index(dim.axis)) for dim in indexing]
    blocks = [
        ir.AffineExpr.get_floor_div(d, dim.block) for d, dim in zip(dims, indexing, strict=True)
    ]
    return ir.AffineMap.get(len(axes), 0, blocks)


def read_indexing(
    attribute: ir.Attribute, what: str, axes: str, whole: bool = False, loops: Sequence[str] = AXES
) -> Indexing:
    """A map from `loops`. `whole` asks for each of `axes`, with no blocks."""
    is_map = isinstance(attribute, ir.AffineMapAttr) and attribute.value.n_dims == len(loops)
    require(is_map, f"{what} must be an affine map from ({', '.join(loops)})")
    dims = []
    for expr in attribute.value.results:
        block = 1
        if isinstance(expr, ir.AffineFloorDivExpr) and isinstance(expr.rhs, ir.AffineConstantExpr):
            expr, block = expr.lhs, expr.rhs.value
        plain = isinstance(expr, ir.AffineDimExpr) and block > 0
        require(plain, f"{what} may only use an axis, or an axis floordiv a block size")
        dims.append(Dim(loops[expr.position], block))
    stack, rest = problem.unstacked(tuple(dims))
    used = [dim.axis for dim in rest]
    require("g" not in used, f"{what} may only use g for its first dimension")
    require(not whole or stack in ((), G), f"{what} may not divide g")
    names = " and ".join(axes)
    require(len(set(used) & set(axes)) == len(used), f"{what} may only use {names}, once each")
    require(not whole or set(rest) == set(map(Dim, axes)), f"{what} must use all of {names}")
    return tuple(dims)


def _read(op: ir.Operation) -> ScaledMatmul:
    attributes = ops.attributes_of(op)
    sides = {name: attributes.get(name) for name in ("lhs", "rhs")}
    for name, side in sides.items():
        complete = isinstance(side, ir.DictAttr) and "format" in side and "map" in side
        require(complete, f"'{name}' must be a dictionary with a format and a map")
    arrays = {
        name: attributes.get(name, ir.ArrayAttr.get([]))
        for name in ("input_maps", "result_maps", "kernels", "notes")
    }
    for name, array in arrays.items():
        require(isinstance(array, ir.ArrayAttr), f"'{name}' must be an array")
    values = list(op.operands)
    parts = [(name, part) for part in _PARTS for name in sides if part in attributes[name]]
    twins = (1 + sum(name == "rhs" for name, _ in parts)) * (PAIRED in attributes)
    count = 2 + len(parts) + ("groups" in attributes) + twins + len(arrays["input_maps"])
    require(len(values) == count, f"its attributes describe {count} operands, not {len(values)}")

    rest, loops = iter(values), _loops(attributes["lhs"])
    data = {name: _read_data(name, attributes[name], next(rest), loops) for name in sides}
    read = {each: _read_part(*each, attributes[each[0]], next(rest), loops) for each in parts}
    lhs, rhs = (Operand(data[name], *(read.get((name, p)) for p in _PARTS)) for name in sides)
    require(not (lhs.metadata and rhs.metadata), "only one operand may be sparse")
    groups = _read_groups(attributes["groups"], next(rest)) if "groups" in attributes else None
    twin = None
    if twins:
        twin = rhs.with_each(lambda part: replace(part, source=next(rest)))
    inputs = [
        load(next(rest), read_indexing(m, "an input map", "mn", loops=loops))
        for m in arrays["input_maps"]
    ]
    sum_type = _read_sum_type(op, lhs, rhs)
    epilogue = computation.read_epilogue(op, [*_sums(sum_type, twin), *inputs], "".join(loops[:-1]))
    whole = not maxima.within(epilogue)
    indexings = [
        read_indexing(m, "a result map", "mn", whole, loops) for m in arrays["result_maps"]
    ]
    agree = 0 < len(op.results) == len(indexings) == len(epilogue)
    require(agree, "it needs as many result maps and yielded values as results, and one at least")

    accumulate = getattr(attributes.get("accumulate"), "value", "precise")
    require(accumulate in ("precise", "fast"), '\'accumulate\' must be "precise" or "fast"')
    matmul = ScaledMatmul(
        lhs,
        rhs,
        tuple(map(Result, epilogue, indexings)),
        accumulate,
        tuple(map(_read_variant, arrays["kernels"])),
        tuple(each.value for each in arrays["notes"] if isinstance(each, ir.StringAttr)),
        sum_type,
        twin,
        groups,
    )
    require(matmul.axes == loops, "its maps are from (g, m, n, k) just when G has a size")
    if "g" in loops:
        _verify_batch(matmul)
    return matmul


def _loops(lhs: ir.DictAttr) -> Sequence[str]:
    is_map = isinstance(lhs["map"], ir.AffineMapAttr)
    return BATCHED_AXES if is_map and lhs["map"].value.n_dims == len(BATCHED_AXES) else AXES


def _read_groups(kind: ir.Attribute, source: ir.Value) -> Groups:
    name = getattr(kind, "value", "")
    require(name in _GROUPINGS, '\'groups\' must be "offsets" or "counts"')
    require(ops.element_name(source) == "i32", f"its {name} must be i32, not {source.type}")
    return Groups(Grouping(name), load(source, G))


def _verify_batch(matmul: ScaledMatmul) -> None:
    specs = list(map(spec, matmul.operands))
    is_paired = any(each.stack and each.packing > 1 and not each.indexing for each in specs)
    require(not is_paired, "4-bit codes may not be packed along g")
    require(not maxima.within(matmul.epilogue), "with g, its epilogue may take no maxima")
    results = [each.spec for each in matmul.results]
    if "g" in matmul.result_axes:
        require(all(each.stack for each in results), "a result map must use g")
    else:
        uses_both = any(each.stack and "m" in each.axes for each in (*specs, *results))
        require(not uses_both, "with offsets, m settles the group, so no map may use both")


def _describe_variant(variant: Variant) -> dict[str, object]:
    return {"config": str(variant.config), **({"m": variant.rows} if variant.rows else {})}


def _read_variant(entry: ir.Attribute) -> Variant:
    require(isinstance(entry, ir.DictAttr) and "config" in entry, "each kernel needs a 'config'")
    ranges = entry["m"] if "m" in entry else ()  # noqa: SIM401 (DictAttr has no `get`)
    rows = tuple((first.value, last.value) for first, last in ranges)
    return Variant(KernelConfig.parse(entry["config"].value), rows)


def _read_data(name: str, side: ir.DictAttr, source: ir.Value, loops: Sequence[str]) -> Load:
    allowed = formats.OPERAND_FORMATS
    require(str(side["format"]) in allowed, f"{name}.format must be one of {', '.join(allowed)}")
    is_dense = "metadata" not in side
    indexing = read_indexing(side["map"], f"{name}.map", _AXES_OF[name], is_dense, loops)
    if not is_dense:
        allowed = formats.SPARSE_FORMATS
        require(str(side["format"]) in allowed, f"a sparse {name} holds {', '.join(allowed)}")
        require("zero" not in side, f"a sparse {name} has no zero point")
        _require_rows(name, "map", indexing, problem.SPARSE_VALUES)
    return _read_as(str(side["format"]), name, source, indexing)


def _require_rows(name: str, key: str, indexing: Indexing, last: Dim) -> None:
    rows = Dim(_AXES_OF[name][0]), last
    expected = f"({rows[0]}, k floordiv {last.block})"
    require(indexing in (rows, G + rows), f"a sparse {name}'s {key} must give {expected}")


def _read_part(
    name: str, part: str, side: ir.DictAttr, source: ir.Value, loops: Sequence[str]
) -> Load:
    """An operand's scale, zero point or metadata."""
    what, key, allowed = f"{name}'s {part}", f"{part}_format", _PARTS[part]
    format = str(side[key]) if key in side else ops.element_name(source)
    require(
        format in allowed,
        f"{what} must hold one of {', '.join(allowed)}, not {format}; "
        f"{name}.{key} names the format of an integer tensor",
    )
    indexing = read_indexing(side[part], f"{name}.{part}", _AXES_OF[name], loops=loops)
    if part == "metadata":
        _require_rows(name, part, indexing, problem.SPARSE_METADATA)
    else:
        block, multiple = problem.block_along(indexing, "k") or 0, problem.SCALE_BLOCK_MULTIPLE
        require(block % multiple == 0, f"{what} block along K must be a multiple of {multiple}")
    return _read_as(format, what, source, indexing)


def _read_as(format: str, what: str, source: ir.Value, indexing: Indexing) -> Load:
    stored = ops.element_name(source)
    has_own_type = stored == format and format not in INTEGERS and packing(format) == 1
    matches = has_own_type or stored == storage_type(format)
    require(matches, f"{what} holds {stored}, which cannot be read as {format}")
    return load(source, indexing, ops.type_named(format))


def _read_sum_type(op: ir.Operation, lhs: Operand, rhs: Operand) -> str:
    """The epilogue asks for the exact sum of integers by taking an i32."""
    block_counts = [len(region.blocks) for region in op.regions]
    require(block_counts == [1, 0], "it takes an epilogue region, and then an empty one")
    if list(map(str, ops.body(op).arguments.types))[:1] != ["i32"]:
        return "f32"
    require(
        all(each.is_integer and not each.scale for each in (lhs, rhs)),
        "a sum in i32 needs integer operands, no scales, and integer zero points "
        "that do not vary along K",
    )
    return "i32"


def _verify_shapes(matmul: ScaledMatmul, op: ir.Operation) -> None:
    for read in matmul.operands:
        rank = len(tensors.static_shape(read.source))
        require(rank == len(read.index), f"{read.source.type} does not have its map's rank")
    for side in (matmul.lhs, matmul.rhs):
        if side.metadata:
            is_alike = spec(side.metadata).stack == spec(side.data).stack
            require(is_alike, "a sparse operand's map and metadata must both use g, or neither")
            require((matmul.static_size("k") or 0) % problem.SPARSE_MULTIPLE == 0, SPARSE_K_RULE)
    for read in matmul.operands:
        shape = tensors.static_shape(read.source)
        for actual, dim in zip(shape, spec(read).stored_indexing, strict=True):
            size = matmul.static_size(dim.axis)
            fits = actual is None or size is None or actual == ceil_div(size, dim.block)
            require(fits, f"{read.source.type} does not fit {dim.axis.upper()} = {size}")
    for expr in (*matmul.inputs, *matmul.epilogue):
        require(str(expr.type) in ELEMENT_BYTES, f"it cannot load or store {expr.type}")
    for expected, result in zip(matmul.result_types(), op.results, strict=True):
        require(expected == result.type, f"its result must be {expected}, not {result.type}")
