"""Sets our AMD main loops beside stock IREE's, from the assembly of each. It needs no GPU.

Usage: python benchmarks/amd_assembly.py [SIZE]
"""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from compiler_plugin import driver
from compiler_plugin.backend import iree_compile
from compiler_plugin.options import Options
from compiler_plugin.targets import Gpu, find_target

#: Each target, with the E4M3 type that it multiplies.
ELEMENTS = {"gfx942": "f8E4M3FNUZ", "gfx950": "f8E4M3FN"}

_SIMDS, _SIMD_REGISTERS, _SIMD_WAVES, _REGISTER_GRANULE = 4, 512, 8, 8
_LOAD_BYTES = {"ubyte": 1, "ushort": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}

_MATMUL = """
func.func @main(%a: {operand}, %b: {operand}) -> {result} {{
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : {result}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {result}) -> {result}
  %sums = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
      affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : {operand}, {operand}) outs(%zeros : {result}) -> {result}
  return %sums : {result}
}}"""


@dataclass(frozen=True)
class Figures:
    #: In one trip round the main loop.
    instructions: int
    mfmas: int
    #: Read from global memory.
    bytes_per_flop: float
    registers: int
    lds_bytes: int
    waves_per_simd: float

    @property
    def mfma_share(self) -> float:
        return self.mfmas / self.instructions

    @staticmethod
    def of(assembly: str, target: Gpu) -> Figures:
        def metadata(name: str) -> int:
            (value,) = re.findall(rf"\.{name}:\s+(\d+)", assembly)
            return int(value)

        loop = _main_loop(assembly)
        shapes = re.findall(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)", loop)
        flops = sum(2 * math.prod(map(int, shape)) for shape in shapes)
        loads = re.findall(r"(?:buffer|global)_load_(?:lds_)?(\w+)", loop)
        loaded = target.wave_size * sum(_LOAD_BYTES[load] for load in loads)

        registers, lds = metadata("vgpr_count"), metadata("group_segment_fixed_size")
        waves = metadata("max_flat_workgroup_size") // target.wave_size
        allotted = math.ceil(registers / _REGISTER_GRANULE) * _REGISTER_GRANULE
        by_registers = min(_SIMD_WAVES, _SIMD_REGISTERS // allotted) * _SIMDS // waves
        workgroups = min(by_registers, target.shared_bytes // lds)
        count = len(re.findall(r"^\s+[a-z]\w+", loop, re.MULTILINE))
        return Figures(
            count, len(shapes), loaded / flops, registers, lds, workgroups * waves / _SIMDS
        )


def _main_loop(assembly: str) -> str:
    """The main loop: of all spans from a label to a branch back, the one with the most MFMAs."""
    loops = re.finditer(
        r"^(\.LBB\w+):(?=(.*s_c?branch\w* \1$))", assembly, re.MULTILINE | re.DOTALL
    )
    return max((loop[2] for loop in loops), key=lambda body: body.count("v_mfma"))


def compare(name: str, size: int) -> dict[str, Figures]:
    """Both compilers' figures for a cube of this size, with K-major operands and an f32 result."""
    target = find_target(name)
    assert isinstance(target, Gpu)
    types = {"operand": ELEMENTS[name], "result": "f32"}
    source = _MATMUL.format_map(
        {k: f"tensor<{size}x{size}x{t}>" for k, t in types.items()}
    ).encode()
    with TemporaryDirectory() as ours, TemporaryDirectory() as stock:
        driver.compile(source, "matmul", Options(target), dump_to=Path(ours))
        iree_compile(
            source,
            "--iree-hal-target-device=hip",
            f"--iree-rocm-target={name}",
            "--iree-opt-level=O3",
            f"--iree-hal-dump-executable-intermediates-to={stock}",
        )
        return {
            compiler: Figures.of(next(Path(folder).glob("*.rocmasm")).read_text(), target)
            for compiler, folder in (("fp8_iree", ours), ("stock IREE", stock))
        }


def main(size: int = 4096) -> None:
    print("| Target | Compiler | MFMA share | Bytes per 1000 FLOP | VGPRs | LDS | Waves per SIMD |")
    print("|---|---|---|---|---|---|---|")
    for name in ELEMENTS:
        for compiler, loop in compare(name, size).items():
            print(
                f"| {name} | {compiler} | {loop.mfma_share:.0%} ({loop.mfmas} of "
                f"{loop.instructions}) | {1000 * loop.bytes_per_flop:.1f} | {loop.registers} "
                f"| {loop.lds_bytes / 1024:g} KiB | {loop.waves_per_simd:g} |"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
