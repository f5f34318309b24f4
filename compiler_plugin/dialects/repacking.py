"""`fp8.repack`: a K-major copy of an operand, with zeros up to the K that its result has.

    %rows = "fp8.repack"(%b) {map = affine_map<(m, k) -> (k, m)>}
        : (tensor<100x8xi8>) -> tensor<8x112xi8>

The `repack` pass makes it, and `tile` turns it into a kernel.
"""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects.computation import Result, SizedByTensors
from compiler_plugin.dialects.indexed import affine_map, load, read_indexing
from compiler_plugin.ir import ops
from compiler_plugin.ir.expressions import Load
from compiler_plugin.spec.tensors import Dim

NAME = "fp8.repack"
K_MAJOR = (Dim("m"), Dim("k"))


@dataclass(frozen=True)
class Repacking(SizedByTensors):
    """`fp8.repack` as a value: the copy of an operand to a K-major, padded tensor."""

    noun = "repacking"
    axes = "mk"

    #: The single result, whose value is the operand's element. K is static.
    results: tuple[Result, ...]
    padded_k: int

    @staticmethod
    def of(source: ir.Value, is_k_major: bool, padded_k: int) -> Repacking:
        return Repacking(
            (Result(load(source, K_MAJOR[:: 1 if is_k_major else -1]), K_MAJOR),), padded_k
        )

    @property
    def operands(self) -> list[Load]:
        return self.inputs

    @property
    def data(self) -> list[Load]:
        return self.inputs

    def result_types(self) -> list[ir.Type]:
        (type,) = super().result_types()
        return [ir.RankedTensorType.get([type.shape[0], self.padded_k], type.element_type)]

    def build(self) -> ir.Operation:
        (read,) = self.inputs
        return ops.create(
            NAME, [read.source], self.result_types(), map=affine_map(read.index, "mk")
        )

    @staticmethod
    def read(op: ir.Operation) -> Repacking:
        indexing = read_indexing(op.attributes["map"], "its map", "mk", whole=True, loops="mk")
        return Repacking.of(op.operands[0], indexing == K_MAJOR, op.result.type.shape[1])
