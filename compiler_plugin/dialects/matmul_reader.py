"""Reads `fp8.scaled_matmul` into a `ScaledMatmul`. Users write the op, so this is its verifier."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from compiler_plugin.dialects import computation, reductions
from compiler_plugin.dialects.computation import Result, require
from compiler_plugin.dialects.indexed import SwizzledLoad, load, read_indexing, spec
from compiler_plugin.dialects.scaled_matmul import (
    NAME,
    PARTS,
    SPARSE_K_RULE,
    Groups,
    Operand,
    ScaledMatmul,
    sums,
)
from compiler_plugin.errors import CompileError
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.expressions import Load
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec import formats
from compiler_plugin.spec.formats import ELEMENT_BYTES, INTEGERS, packing, storage_type
from compiler_plugin.spec.problems import Grouping
from compiler_plugin.spec.tensors import (
    AXES,
    BATCHED_AXES,
    SCALE_BLOCK_MULTIPLE,
    SPARSE_METADATA,
    SPARSE_MULTIPLE,
    SPARSE_VALUES,
    Dim,
    G,
    Indexing,
    block_along,
)

_AXES_OF = {"lhs": "mk", "rhs": "nk"}
_GROUPINGS = ("offsets", "counts")


def read_matmul(op: ir.Operation) -> ScaledMatmul:
    """Verify an `fp8.scaled_matmul` op, and read it."""
    try:
        matmul = _read(op)
        _verify_shapes(matmul, op)
    except CompileError as error:
        raise ops.error_at(op, f"{NAME}: {error}") from None
    return matmul


def matmuls_in(root: ir.Operation) -> Iterator[tuple[ir.Operation, ScaledMatmul]]:
    """Each matmul op under `root`, with its `ScaledMatmul`.

    An op is read only when its turn comes, so the caller may replace those before it.
    """
    return ((op, read_matmul(op)) for op in ops.walk(root, NAME))


def _read(op: ir.Operation) -> ScaledMatmul:
    attributes = ops.attributes_of(op)
    written = attributes.get("rhs")
    rights = list(written) if isinstance(written, ir.ArrayAttr) and len(written) else [written]
    require(all(right == rights[0] for right in rights), "its right operands must be alike")
    sides: dict[str, Any] = {"lhs": attributes.get("lhs"), "rhs": rights[0]}
    for name, side in sides.items():
        complete = isinstance(side, ir.DictAttr) and "format" in side and "map" in side
        require(complete, f"'{name}' must be a dictionary with a format and a map")
    arrays = {
        name: attributes.get(name, ir.ArrayAttr.get([]))
        for name in ("input_maps", "result_maps", "notes")
    }
    for name, array in arrays.items():
        require(isinstance(array, ir.ArrayAttr), f"'{name}' must be an array")
    values = list(op.operands)
    parts = [(name, part) for part in PARTS for name in sides if part in sides[name]]
    others = (1 + sum(name == "rhs" for name, _ in parts)) * (len(rights) - 1)
    count = 2 + len(parts) + ("groups" in attributes) + others + len(arrays["input_maps"])
    count += "gathered" in attributes
    require(len(values) == count, f"its attributes describe {count} operands, not {len(values)}")

    rest, loops = iter(values), _loops(sides["lhs"])
    data = {name: _read_data(name, sides[name], next(rest), loops) for name in sides}
    read = {
        (name, part): _read_part(name, part, sides[name], next(rest), loops) for name, part in parts
    }
    lhs, rhs = (
        Operand(
            data[name],
            **{part: read.get((name, part)) for part in PARTS},
            rounds_to=_read_roundings(name, sides[name]),
        )
        for name in sides
    )
    require(not (lhs.metadata and rhs.metadata), "only one operand may be sparse")
    groups = _read_groups(attributes["groups"], next(rest)) if "groups" in attributes else None
    further = [rhs.map_parts(lambda part: replace(part, source=next(rest))) for _ in rights[1:]]
    inputs = [
        load(next(rest), read_indexing(m, "an input map", "mn", loops=loops, periodic=True))
        for m in arrays["input_maps"]
    ]
    sum_type = _read_sum_type(op, lhs, rhs)
    epilogue = computation.read_epilogue(
        op, [*sums(sum_type, len(rights)), *inputs], "".join(loops[:-1])
    )
    require(not reductions.has_sums(epilogue), f"its epilogue may not use {reductions.ROW_SUM}")
    whole = not reductions.within(epilogue)
    indexings = [
        read_indexing(m, "a result map", "mn", whole, loops) for m in arrays["result_maps"]
    ]
    agree = 0 < len(op.results) == len(indexings) == len(epilogue)
    require(agree, "it needs as many result maps and yielded values as results, and one at least")

    accumulate = getattr(attributes.get("accumulate"), "value", "precise")
    require(accumulate in ("precise", "fast"), '\'accumulate\' must be "precise" or "fast"')
    matmul = ScaledMatmul(
        lhs,
        (rhs, *further),
        tuple(map(Result, epilogue, indexings)),
        accumulate,
        tuple(note.value for note in arrays["notes"] if isinstance(note, ir.StringAttr)),
        sum_type,
        groups,
    )
    if "gathered" in attributes:
        sources = [values[number.value] for number in attributes["gathered"]]
        matmul = matmul.gathering(load(next(rest), (Dim("m"),)), {x: x for x in sources})
    require(matmul.axes == loops, "its maps are from (g, m, n, k) just when G has a size")
    if "g" in loops:
        _verify_batch(matmul)
    return matmul


def _loops(lhs: ir.DictAttr) -> Sequence[str]:
    is_map = isinstance(lhs["map"], ir.AffineMapAttr)
    return BATCHED_AXES if is_map and lhs["map"].value.n_dims == len(BATCHED_AXES) else AXES


def _read_roundings(name: str, side: ir.DictAttr) -> tuple[str, ...]:
    if "rounds_to" not in side:
        return ()
    types = (
        tuple(map(str, side["rounds_to"])) if isinstance(side["rounds_to"], ir.ArrayAttr) else ("",)
    )
    require(set(types) <= {"f16", "bf16"}, f"{name}.rounds_to must be an array of f16 and bf16")
    return types


def _read_groups(kind: ir.Attribute, source: ir.Value) -> Groups:
    name = getattr(kind, "value", "")
    require(name in _GROUPINGS, '\'groups\' must be "offsets" or "counts"')
    require(ops.element_name(source) == "i32", f"its {name} must be i32, not {source.type}")
    return Groups(Grouping(name), load(source, G))


def _verify_batch(matmul: ScaledMatmul) -> None:
    specs = list(map(spec, matmul.operands))
    packs_g = any(tensor.stack and tensor.packing > 1 and not tensor.indexing for tensor in specs)
    require(not packs_g, "4-bit codes may not be packed along g")
    require(matmul.allows_maxima, "with g, a maximum needs offsets, and must lie within a row")
    results = [result.spec for result in matmul.results]
    if "g" in matmul.result_axes:
        require(all(result.stack for result in results), "a result map must use g")
    else:
        uses_both = any(tensor.stack and "m" in tensor.axes for tensor in (*specs, *results))
        require(not uses_both, "with offsets, m settles the group, so no map may use both")


def _read_data(name: str, side: ir.DictAttr, source: ir.Value, loops: Sequence[str]) -> Load:
    allowed = formats.OPERAND_FORMATS
    require(str(side["format"]) in allowed, f"{name}.format must be one of {', '.join(allowed)}")
    is_dense = "metadata" not in side
    indexing = read_indexing(side["map"], f"{name}.map", _AXES_OF[name], is_dense, loops)
    if not is_dense:
        allowed = formats.SPARSE_FORMATS
        require(str(side["format"]) in allowed, f"a sparse {name} holds {', '.join(allowed)}")
        require("zero" not in side, f"a sparse {name} has no zero point")
        _require_rows(name, "map", indexing, SPARSE_VALUES)
    return _read_as(str(side["format"]), name, source, indexing)


def _require_rows(name: str, key: str, indexing: Indexing, last: Dim) -> None:
    rows = Dim(_AXES_OF[name][0]), last
    expected = f"({rows[0]}, k floordiv {last.block})"
    require(indexing in (rows, G + rows), f"a sparse {name}'s {key} must give {expected}")


def _read_part(
    name: str, part: str, side: ir.DictAttr, source: ir.Value, loops: Sequence[str]
) -> Load:
    """Read an operand's scale, zero point or metadata."""
    what, key, allowed = f"{name}'s {part}", f"{part}_format", PARTS[part]
    format = str(side[key]) if key in side else ops.element_name(source)
    require(
        format in allowed,
        f"{what} must hold one of {', '.join(allowed)}, not {format}; "
        f"{name}.{key} names the format of an integer tensor",
    )
    indexing = read_indexing(side[part], f"{name}.{part}", _AXES_OF[name], loops=loops)
    if part == "metadata":
        _require_rows(name, part, indexing, SPARSE_METADATA)
    else:
        block, multiple = block_along(indexing, "k") or 0, SCALE_BLOCK_MULTIPLE
        require(block % multiple == 0, f"{what} block along K must be a multiple of {multiple}")
    read = _read_as(format, what, source, indexing)
    is_swizzled = part == "scale" and "scale_layout" in side
    return SwizzledLoad(read.type, source, indexing) if is_swizzled else read


def _read_as(format: str, what: str, source: ir.Value, indexing: Indexing) -> Load:
    stored = ops.element_name(source)
    has_own_type = stored == format and format not in INTEGERS and packing(format) == 1
    matches = has_own_type or stored == storage_type(format)
    require(matches, f"{what} holds {stored}, which cannot be read as {format}")
    return load(source, indexing, ops.type_named(format))


def _read_sum_type(op: ir.Operation, lhs: Operand, rhs: Operand) -> str:
    """The accumulator's type. An epilogue asks for the exact sum of integers by taking an i32."""
    block_counts = [len(region.blocks) for region in op.regions]
    require(block_counts == [1, 0], "it takes an epilogue region, and then an empty one")
    if list(map(str, ops.body(op).arguments.types))[:1] != ["i32"]:
        return "f32"
    require(
        all(side.is_integer and not side.scale for side in (lhs, rhs)),
        "a sum in i32 needs integer operands, no scales, and integer zero points "
        "that do not vary along K",
    )
    return "i32"


def _verify_shapes(matmul: ScaledMatmul, op: ir.Operation) -> None:
    row_major = [read for read in matmul.operands if not isinstance(read, SwizzledLoad)]
    for read in row_major:
        rank = len(tensors.static_shape(read.source))
        require(rank == len(read.index), f"{read.source.type} does not have its map's rank")
    for side in (matmul.lhs, matmul.rhs):
        if side.metadata:
            is_alike = spec(side.metadata).stack == spec(side.data).stack
            require(is_alike, "a sparse operand's map and metadata must both use g, or neither")
            require((matmul.static_size("k") or 0) % SPARSE_MULTIPLE == 0, SPARSE_K_RULE)
    for read in row_major:
        shape = tensors.static_shape(read.source)
        dimensions = list(zip(shape, spec(read).stored_indexing, strict=True))
        for actual, dim in dimensions[spec(read).is_gathered :]:
            size = matmul.static_size(dim.axis)
            wanted = dim.period or (size and ceil_div(size, dim.block))
            fits = actual is None or wanted is None or actual == wanted
            require(fits, f"{read.source.type} does not fit {dim.axis.upper()} = {size}")
    for expr in (*matmul.inputs, *matmul.epilogue):
        require(str(expr.type) in ELEMENT_BYTES, f"it cannot load or store {expr.type}")
    for expected, result in zip(matmul.result_types(), op.results, strict=True):
        require(expected == result.type, f"its result must be {expected}, not {result.type}")
