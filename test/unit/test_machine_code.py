"""What the chips would run: the PTX as NVIDIA's assembler takes it, and AMD's assembly."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from assembly import assemble, check_ptx

from compiler_plugin import driver
from compiler_plugin.backend import iree_compile
from compiler_plugin.layers import (
    BLOCKS,
    Activation,
    Attend,
    Cast,
    Layer,
    Matmul,
    Operand,
    Quantise,
)
from compiler_plugin.layers.build import bytecode
from compiler_plugin.options import Options
from compiler_plugin.planning import selection
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.spec.tensors import TensorSpec
from compiler_plugin.targets import TARGETS, Gpu, find_target
from fp8_iree_bench.format_sections import mx

ROOT = Path(__file__).parents[2]
SAMPLES = sorted((ROOT / "samples" / "mlir").glob("*.mlir"))
GPUS = [each for each in TARGETS if isinstance(each, Gpu)]

#: The suffix of each operand type in PTX, and in AMD's mnemonics.
PTX_TYPES = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2", "f6E3M2FN": "e3m2", "f4E2M1FN": "e2m1"}
AMD_TYPES = {"f8E4M3FN": "fp8", "f8E4M3FNUZ": "fp8", "f8E5M2": "bf8", "f8E5M2FNUZ": "bf8"}


def mnemonics(source, target):
    """A pattern for the instruction that each kernel of the program is reported to use."""
    records = map(json.loads, driver.describe(source, "program", Options(target)).values())
    for matmul in (each for record in records for each in record["matmuls"]):
        for kernel in matmul["kernels"]:
            types = kernel["types"]
            family, m, n, k = re.fullmatch(
                r"(.*)\.m(\d+)n(\d+)k(\d+)", kernel["instruction"]
            ).groups()
            if family == "scaled_mfma":
                yield rf"v_mfma_scale_f32_{m}x{n}x{k}_f8f6f4"
            elif family == "tcgen05":
                yield rf"tcgen05\.mma\.cta_group::{1 + (m == '256')}\.kind::"
            elif family == "smfmac":
                yield rf"v_smfmac_f32_{m}x{n}x{k}_{'_'.join(map(AMD_TYPES.get, types))}"
            elif family in ("mfma", "wmma"):
                pair = "_".join(
                    dict.fromkeys(types) if "16" in types[0] else map(AMD_TYPES.get, types[::-1])
                )
                yield rf"v_{family}_f32_{m}x{n}x{k}_{'f8f6f4' if int(k) >= 64 else pair}"
            else:
                pair = ".".join(PTX_TYPES.get(each, each) for each in types)
                name, _, suffix = family.partition(".block")
                name = name.replace("wgmma.sp", "wgmma.mma_async.sp")
                yield rf"{name}\S*\.m{m}n{n}k{k}\S*{suffix}\S*\.f32\.{pair}"


#: Each takes seconds, so unless a target is named these are assembled only for some.
ONLY_FOR = {
    "linear_gelu": ("sm_90a", "sm_89", "gfx942"),
    **dict.fromkeys(("mxfp8", "mxfp6_by_mxfp4"), ("sm_120a", "gfx950")),
    **dict.fromkeys(("mxfp4", "nvfp4"), ("sm_100a", "sm_120a")),
    **dict.fromkeys(("int4_weights", "batched", "grouped"), ("sm_90a",)),
    "mlp": ("sm_90a", "sm_100a", "sm_89", "gfx950"),
    "extend_fnuz": ("sm_90a", "sm_80", "gfx942", "gfx1201"),
    "sparse_weights": ("sm_90a", "sm_120a", "gfx950"),
    **dict.fromkeys(("gated", "quantise"), ("gfx942",)),
}
#: A family's target has the same kernels as its first chip's.
USUAL = [target.name for target in GPUS if not target.name.endswith(("f", "1200"))]


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        named = list(map(find_target, metafunc.config.getoption("--target") or ()))
        cases = [
            pytest.param(path, target, id=f"{path.stem}-{target.name}")
            for path in SAMPLES
            for target in GPUS
            if (target in named if named else target.name in ONLY_FOR.get(path.stem, USUAL))
        ]
        metafunc.parametrize(("path", "target"), cases)


def test_sample_reaches_its_instruction_without_spills(path, target, tmp_path):
    source = path.read_bytes()
    text = assemble(source, target, tmp_path)
    patterns = list(mnemonics(source, target))
    assert bool(patterns) == (b"matmul" in source or b'"reduction"' in source)
    for pattern in patterns:
        assert re.search(pattern, text), pattern


@pytest.mark.parametrize(
    ("name", "sample", "chip"),
    [
        ("sm_80", "one_mfma", "sm_86"),
        ("sm_80", "one_mfma", "sm_87"),
        ("sm_100f", "matmul_fnuz", "sm_103"),
        ("sm_120f", "mxfp4", "sm_121"),
    ],
)
def test_code_assembles_for_the_other_chips_that_get_it(name, sample, chip, tmp_path):
    source = (ROOT / "samples" / "mlir" / f"{sample}.mlir").read_bytes()
    assert find_target(chip).name == name
    assert "mma." in assemble(source, find_target(name), tmp_path)
    check_ptx(next(tmp_path.glob("*.ptx")), replace(find_target(name), name=chip))


def matmul(m, n, k, lhs, rhs):
    """The one-instruction sample, at other sizes and types."""
    text = (ROOT / "samples" / "mlir" / "one_mfma.mlir").read_text()
    sides = iter([f"{m}x{k}x{lhs}", f"{n}x{k}x{rhs}"] * 2)
    text = re.sub("16x32xf8E4M3FNUZ", lambda _: next(sides), text)
    return text.replace("<16x16xf32", f"<{m}x{n}xf32").encode()


@pytest.mark.parametrize(
    ("name", "shape", "types", "mnemonic"),
    [
        ("gfx942", (16, 16, 32), ("f8E4M3FNUZ", "f8E5M2FNUZ"), "16x16x32_bf8_fp8"),
        ("gfx942", (32, 32, 16), ("f8E5M2FNUZ", "f8E4M3FNUZ"), "32x32x16_fp8_bf8"),
        ("gfx950", (16, 16, 128), ("f8E4M3FN", "f8E4M3FN"), "16x16x128_f8f6f4"),
        ("gfx950", (32, 32, 64), ("f8E5M2", "f8E4M3FN"), "32x32x64_f8f6f4"),
    ],
)
def test_one_instructions_shape_is_one_instruction(name, shape, types, mnemonic, tmp_path):
    text = assemble(matmul(*shape, *types), find_target(name), tmp_path)
    assert re.findall(r"v_mfma_f32_(\w+)", text) == [mnemonic]


@pytest.mark.parametrize("name", ["gfx942", "gfx950", "gfx1201", "sm_89", "sm_100a", "sm_120a"])
def test_the_largest_tiles_do_not_spill(name, tmp_path):
    source, target = matmul(4000, 4000, 4000, "f8E4M3FN", "f8E4M3FN"), find_target(name)
    (pattern,) = mnemonics(source, target)
    assert re.search(pattern, assemble(source, target, tmp_path))


@pytest.mark.parametrize("name", ["gfx942", "gfx950", "sm_120a"])
def test_a_long_k_is_split_among_most_processors(name, tmp_path):
    source, target = matmul(8, 512, 32768, "f8E4M3FN", "f8E4M3FN"), find_target(name)
    (problem,) = driver.problems(source, "program", Options(target))
    (kernel,) = selection.select(problem, Options(target))
    config = kernel.config
    tiles = 512 // (config.tile_m if config.swap else config.tile_n)
    assert tiles * config.split_k >= target.processors / 2
    assemble(source, target, tmp_path)

    for options in (Options(target, batch_invariant=True), Options(target, repack=False)):
        assert selection.select(problem, options)[0].config.split_k == 1


@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_a_large_matmul_fills_the_chip_and_multiplies_in_unbroken_turns(name, tmp_path):
    target = find_target(name)
    element = target.multiplied_as("f8E4M3FN")
    source = matmul(4096, 4096, 4096, element, element)
    (problem,) = driver.problems(source, "program", Options(target))
    (kernel,) = selection.select(problem, Options(target))
    tiles = -(-4096 // kernel.config.tile_m) * -(-4096 // kernel.config.tile_n)
    assert tiles == target.processors

    text = assemble(source, target, tmp_path)
    turns = re.findall(r"s_setprio 1\n(.*?)s_setprio 0", text, re.DOTALL)
    issued = [word for turn in turns for word in re.findall(r"^\s+([a-z]\w+)", turn, re.MULTILINE)]
    assert len(issued) == text.count("v_mfma") and all("v_mfma" in word for word in issued)


@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_buffer_flags_are_those_of_stock_irees_kernels(name):
    flags = "--iree-hal-target-device=hip", f"--iree-rocm-target={name}"
    source = matmul(64, 64, 64, "f16", "f16")
    lowered = iree_compile(source, *flags, "--compile-to=executable-targets").decode()
    word, *_ = re.findall(r"rocdl.make.buffer.rsrc .*, (%\w+) :", lowered)
    assert f"{word} = llvm.mlir.constant({find_target(name).buffer_flags} : i32)" in lowered


@pytest.mark.parametrize("has_scales", [False, True])
def test_tma_loads_assemble_for_the_rtx_50_series(has_scales, tmp_path):
    shape, e4m3 = (4000, 4000, 4000), "f8E4M3FN"
    source = bytecode(mx(shape, e4m3)) if has_scales else matmul(*shape, e4m3, e4m3)
    tile = "tile_m=128,tile_n=128,tile_k=128,stages=2,groups_m=2,groups_n=4"
    config = KernelConfig.parse(f"{tile},loader=tma")
    text = assemble(source, find_target("sm_120a"), tmp_path, config=config)
    assert "cp.async.bulk.tensor.2d.shared::cta" in text
    # The consumers copy only the first stages for themselves, before they claim their registers.
    assert "cp.async.cg" not in text[text.index("setmaxnreg.inc") : text.rindex("mma.sync")]


@pytest.mark.parametrize("name", ["gfx950", "sm_100a", "sm_120a"])
def test_the_largest_tiles_of_mxfp4_do_not_spill(name, tmp_path):
    """A row of 125 scales is read a byte at a time, which takes the most registers."""
    layer = mx((4096, 4096, 4000), "f4E2M1FN")
    source, target = bytecode(layer), find_target(name)
    (pattern,) = mnemonics(source, target)
    text = assemble(source, target, tmp_path)
    assert re.search(pattern, text) and re.search("block_scale|mfma_scale", text)


@pytest.mark.parametrize("format", ["f8E4M3FN", "f4E2M1FN"])
def test_hoppers_producers_convert_mx_without_spills(format, tmp_path):
    layer = mx((4096, 4096, 4096), format)
    text = assemble(bytecode(layer), find_target("sm_90a"), tmp_path)
    assert text.count(".entry") == 1
    assert (".f32.e4m3.e4m3" if format == "f8E4M3FN" else ".f32.bf16.bf16") in text


def test_hopper_has_room_for_the_scales_of_128_tokens_in_two_intervals(tmp_path):
    layer = Layer.of([128, 4096, 4096], Matmul.of("block"), Cast("bf16"))
    config = "tile_m=128,tile_n=128,tile_k=256,stages=3,groups_m=2,loader=tma,swap=true"
    assert "m64n128k32" in assemble(
        bytecode(layer), find_target("sm_90a"), tmp_path, config=KernelConfig.parse(config)
    )


def test_hopper_unpacks_groups_with_zero_points_without_spills(tmp_path):
    weights = Operand.parse("ui4[n,k]", "f16[n,k/128]", "ui4[n,k/128]")
    layer = Layer.of([4096] * 3, Matmul(Operand.parse("f16[m,k]"), weights), Cast("bf16"))
    assert "lop3" in assemble(bytecode(layer), find_target("sm_90a"), tmp_path)


@pytest.mark.parametrize("accumulate", ["precise", "fast"])
def test_large_hopper_tiles_keep_their_wgmmas_in_flight(accumulate, tmp_path):
    source, target = matmul(4096, 4096, 4096, "f8E4M3FN", "f8E4M3FN"), find_target("sm_90a")
    text = assemble(source, target, tmp_path, accumulate=accumulate)
    # With no waits, the sums are read in flight, and the check must see ptxas mend that.
    (tmp_path / "no_waits.ptx").write_text(re.sub(r"wgmma\.wait_group.*?;", "", text))
    with pytest.raises(AssertionError, match="C75"):
        check_ptx(tmp_path / "no_waits.ptx", target)


def test_a_quantising_epilogue_has_one_cvt_a_pair_and_divides_only_for_scales(tmp_path):
    steps = Matmul.of("row", "bf16"), Activation("tanh"), Cast("bf16"), Quantise(BLOCKS["1x128"])
    layer = Layer.of((4096, 14336, 4096), *steps)
    text = assemble(bytecode(layer), find_target("sm_90a"), tmp_path)
    elements = 2 * text.count("cvt.rn.satfinite.e4m3x2")
    assert text.count(".entry") == 1 and elements >= 64
    # A thread has 32 elements of each of its blocks.
    assert text.count("div.rn") + text.count("rcp.rn") <= 2 * elements // 32
    assert "min.NaN" not in text and "max.NaN" in text


@pytest.mark.parametrize(
    "name, masking",
    [
        *((name, {"window": (None, 0)}) for name in ("sm_90a", "sm_89", "gfx942", "gfx950")),
        ("gfx1201", {"window": (None, 0)}),
        ("sm_90a", {"window": (1000, 0)}),
        ("sm_90a", {"mask": TensorSpec.parse("i1[b,m,n]")}),
    ],
)
def test_attention_does_not_spill(name, masking, tmp_path):
    target, places = find_target(name), ("m,h,q,d", "n,h,d", "n,h,e")
    operands = tuple(Operand.parse(f"f8E4M3FN[b,{axes}]", "f32[h]") for axes in places)
    result = TensorSpec.parse("bf16[b,m,h,q,e]")
    step = Attend(operands, (8, 4, 128, 128), result, 0.1, **masking)
    text = assemble(bytecode(Layer.of((4096, 4096, None, 1), step)), target, tmp_path)
    assert re.search(r"(mma|mfma)\S*(e4m3|fp8|f8)", text)
