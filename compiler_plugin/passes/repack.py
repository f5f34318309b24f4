"""`repack`: rewrites operands that the kernels cannot read as they are stored."""

from dataclasses import dataclass, replace

from iree.compiler import ir

from compiler_plugin.dialects import decoding, evaluation, scaled_matmul
from compiler_plugin.dialects.scaled_matmul import Operand, ScaledMatmul
from compiler_plugin.formats import CHUNK_BYTES, ELEMENT_BYTES, packing
from compiler_plugin.ir import ops, tensors
from compiler_plugin.ir.control import branch
from compiler_plugin.ir.expressions import Load
from compiler_plugin.ir.values import Int, Val, apply, ceil_div
from compiler_plugin.passes.base import Pass
from compiler_plugin.planning.pipelined_plan import LONGEST_BUFFER_ROW
from compiler_plugin.planning.problem import Dim
from compiler_plugin.targets import Gpu, Target


@dataclass(frozen=True)
class Repack(Pass):
    """Make operands K-major, of a type that the chip multiplies, with rows of whole 16-byte chunks.

    Each of these costs a pass over the operand, unless it is a constant, so each leaves a note.
    """

    name = "repack"
    target: Target

    def run(self, module: ir.Operation) -> None:
        for op in ops.walk(module, scaled_matmul.NAME):
            with ops.before(op):
                matmul = ScaledMatmul.read(op)
                if isinstance(self.target, Gpu):
                    repacked = _padded(_with_f32_scales(_converted(matmul, self.target, op)))
                    if self.target.driver == "hip":
                        _check_row_length(repacked, self.target, op)
                    if repacked != matmul:
                        ops.replace(op, repacked.build().results)


def _converted(matmul: ScaledMatmul, target: Gpu, op: ir.Operation) -> ScaledMatmul:
    sides = {"lhs": matmul.lhs, "rhs": matmul.rhs}
    formats = [str(operand.data.type) for operand in sides.values()]
    notes = list(matmul.notes)
    if matmul.sum_type == "i32":
        raise ops.error_at(op, f"{target.name} cannot sum in i32")
    native = target.instructions_for(*map(target.multiplied_as, formats))
    if not native or matmul.problem.zeros or matmul.problem.scale_interval(32) < 32:
        # Both 16-bit types hold every narrower value exactly, but neither holds the other.
        wide = "bf16" if "bf16" in formats else "f16"
        if {"f16", "bf16"} <= set(formats):
            raise ops.error_at(op, f"{target.name} cannot multiply f16 by bf16")
        notes.append(
            f"{target.name} has no {' x '.join(formats)}, so both are widened to {wide} first"
        )
        formats = [wide, wide]

    for (name, operand), axis, format in zip(list(sides.items()), "mn", formats, strict=True):
        data, wanted = operand.data, (Dim(axis), Dim("k"))
        is_vector = 1 in tensors.static_shape(data.source) and packing(str(data.type)) == 1
        if data.index != wanted and is_vector:
            data = Load(
                data.type, tensors.reshape(data.source, tensors.shape_of(data.source)[::-1]), wanted
            )
        if data.index != wanted:
            notes.append(f"{name} is not K-major, so it is transposed first")
        if data.index != wanted or str(data.type) != format or operand.zero:
            value = decoding.centred(replace(operand, data=data), format)
            (source,) = evaluation.evaluate([(value, wanted)], wanted, matmul.shape(wanted))
            data = scaled_matmul.load(source, wanted)
        sides[name] = Operand(data, operand.scale)
    return replace(matmul, lhs=sides["lhs"], rhs=sides["rhs"], notes=tuple(notes))


def _with_f32_scales(matmul: ScaledMatmul) -> ScaledMatmul:
    sides, notes = {"lhs": matmul.lhs, "rhs": matmul.rhs}, matmul.notes
    for name, operand in sides.items():
        if (scale := operand.scale) and str(scale.type) != "f32":
            notes += (f"{name}'s scales are converted to f32 first",)
            outputs = [(decoding.number(scale, "f32"), scale.index)]
            (source,) = evaluation.evaluate(outputs, scale.index, matmul.shape(scale.index))
            sides[name] = replace(operand, scale=scaled_matmul.load(source, scale.index))
    return replace(matmul, lhs=sides["lhs"], rhs=sides["rhs"], notes=notes)


def _padded(matmul: ScaledMatmul) -> ScaledMatmul:
    multiple = CHUNK_BYTES // ELEMENT_BYTES[str(matmul.lhs.data.type)]
    k = matmul.size("k")
    if isinstance(k, int) and k % multiple == 0:
        return matmul

    def pad(operand: Operand) -> Operand:
        source = operand.data.source
        rows = tensors.size_of(source, 0)
        shape: list[Int] = [rows, ceil_div(k, multiple) * multiple]
        if isinstance(k, int):
            source = tensors.pad_with_zeros(tensors.reshape(source, [rows, k]), shape)
        else:
            stored = Val(source)
            aligned = (k % multiple).equals(0)
            source = branch(
                aligned,
                lambda: _whole_buffer(stored),
                lambda: _whole_buffer(Val(tensors.pad_with_zeros(stored.raw, shape))),
            ).raw
        return replace(operand, data=replace(operand.data, source=source))

    notes = matmul.notes
    if isinstance(k, int):
        notes += (f"K is not a multiple of {multiple}, so both operands are padded first",)
    return replace(matmul, lhs=pad(matmul.lhs), rhs=pad(matmul.rhs), notes=notes)


def _whole_buffer(tensor: Val) -> Val:
    """Keeps a tensor's offset in its allocation from becoming a result of the enclosing `scf.if`.

    IREE 3.14 infers no range for a dynamic offset, and folds such a result to the other arm's 0.
    """
    sizes = map(Val, tensors.dynamic_sizes(tensors.shape_of(tensor.raw)))
    return apply("flow.tensor.tie_shape", apply("util.optimization_barrier", tensor), *sizes)


def _check_row_length(matmul: ScaledMatmul, target: Gpu, op: ir.Operation) -> None:
    """Buffer loads have 32-bit offsets, which must reach every row of a tile."""
    k, limit = matmul.size("k"), LONGEST_BUFFER_ROW // matmul.problem.lhs.element_bytes
    message = f"on {target.name}, K can be at most {limit}"
    if isinstance(k, Val):
        where = ops.describe_location(op.location) or "a matmul"
        ops.create("cf.assert", [(k <= limit).raw], msg=f"{where}: {message}")
    elif k > limit:
        raise ops.error_at(op, message)
