"""`fp8.quantise`: an epilogue with no matmul before it. It reads its inputs, and reduces them.

    %codes, %scales = "fp8.quantise"(%x) ({ ... }, {}) {input_maps = [...], result_maps = [...]}

Its sizes are those of its inputs. All of its maxima are over the same blocks. If it also sums its
rows, those blocks lie within a row. With maps from (g, m, n), it quantises a batch of matrices.
"""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir

from compiler_plugin.dialects import computation
from compiler_plugin.dialects.computation import Result, SizedByTensors
from compiler_plugin.dialects.indexed import affine_map, load, read_indexing
from compiler_plugin.ir import ops
from compiler_plugin.ir.expressions import Load

NAME = "fp8.quantise"


@dataclass(frozen=True)
class Quantiser(SizedByTensors):
    """`fp8.quantise` as a value: results that are computed from inputs and their maxima."""

    noun = "quantiser"

    results: tuple[Result, ...]

    @property
    def axes(self) -> str:
        return "gmn" if self.results[0].spec.stack else "mn"

    @property
    def operands(self) -> list[Load]:
        return self.inputs

    @property
    def data(self) -> list[Load]:
        return self.inputs

    def build(self) -> ir.Operation:
        inputs = self.inputs
        op = ops.create(
            NAME,
            [read.source for read in inputs],
            self.result_types(),
            regions=2,
            input_maps=[affine_map(read.index, self.axes) for read in inputs],
            result_maps=[affine_map(result.indexing, self.axes) for result in self.results],
        )
        computation.build_epilogue(op, inputs, self.epilogue)
        return op

    @staticmethod
    def read(op: ir.Operation) -> Quantiser:
        loops = "gmn"[-op.attributes["result_maps"][0].value.n_dims :]
        read, written = (
            [
                read_indexing(attribute, "a map", "mn", loops=loops)
                for attribute in op.attributes[name]
            ]
            for name in ("input_maps", "result_maps")
        )
        values = computation.read_epilogue(op, list(map(load, op.operands, read)), loops)
        return Quantiser(tuple(map(Result, values, written)))
