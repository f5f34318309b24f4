"""The supported chips: one frozen description each."""

from compiler_plugin.errors import CompileError
from compiler_plugin.targets import instructions
from compiler_plugin.targets.description import Cpu, Gpu, Rates, Target

__all__ = ["TARGETS", "Cpu", "Gpu", "Target", "find_target", "notice_for"]

TARGETS: tuple[Target, ...] = (
    Cpu(),
    Gpu(
        name="gfx942",
        chips="AMD MI300A, MI300X, MI325X",
        aliases=("cdna3", "mi300a", "mi300x", "mi308x", "mi325", "mi325x"),
        stands_in_for=("gfx940", "gfx941", "mi300"),
        driver="hip",
        features="",
        kernel="pipelined",
        instructions=instructions.CDNA3,
        wave_size=64,
        processors=304,
        shared_bytes=64 * 1024,
        rates=Rates(megahertz=2100, products=2048, cache_bytes=32, memory_bytes=5.3e6),
        copies="buffer",
        chiplets=8,
        recoded=(("f8E4M3FN", "f8E4M3FNUZ"), ("f8E4M3B11FNUZ", "f8E4M3FNUZ")),
    ),
    Gpu(
        name="gfx950",
        chips="AMD MI350X, MI355X",
        aliases=("cdna4", "mi350", "mi350x", "mi355", "mi355x"),
        driver="hip",
        features="",
        kernel="pipelined",
        instructions=instructions.CDNA4,
        wave_size=64,
        processors=256,
        shared_bytes=160 * 1024,
        rates=Rates(megahertz=2400, products=4096, cache_bytes=40, memory_bytes=8e6),
        copies="buffer.lds",
        bank_bytes=256,
        chiplets=8,
    ),
    Gpu(
        name="sm_80",
        chips="NVIDIA A100, A30",
        aliases=("ampere", "a30", "a100", "a800"),
        driver="cuda",
        features="+ptx84",
        kernel="pipelined",
        instructions=instructions.AMPERE,
        wave_size=32,
        processors=108,
        # An A100 has 163 KiB, but this PTX also runs on the smaller chips after it.
        shared_bytes=99 * 1024,
        rates=Rates(megahertz=1410, products=2048, cache_bytes=32, memory_bytes=1.9e6),
    ),
    Gpu(
        name="sm_89",
        chips="NVIDIA L4, L40S, RTX 40 series",
        aliases=(
            *("ada", "l4", "l20", "l40", "l40s", "rtx6000ada"),
            *("rtx4060", "rtx4070", "rtx4080", "rtx4090"),
        ),
        driver="cuda",
        features="+ptx84",
        kernel="pipelined",
        instructions=instructions.ADA,
        wave_size=32,
        processors=128,
        shared_bytes=99 * 1024,
        rates=Rates(megahertz=2500, products=1024, cache_bytes=16, memory_bytes=1e6),
    ),
    Gpu(
        name="sm_90a",
        chips="NVIDIA H100, H200",
        aliases=("sm_90", "hopper", "h100", "h200", "h800", "gh200"),
        driver="cuda",
        features="+ptx84",
        kernel="hopper",
        instructions=instructions.WGMMA,
        wave_size=32,
        processors=132,
        shared_bytes=227 * 1024,
        rates=Rates(megahertz=1830, products=4096, cache_bytes=32, memory_bytes=3.35e6),
    ),
    Gpu(
        name="sm_100a",
        chips="NVIDIA B200, GB200",
        aliases=("sm_100", "b100", "b200", "gb200"),
        driver="cuda",
        features="+ptx86",
        kernel="pipelined",
        instructions=instructions.BLACKWELL_SERVER,
        wave_size=32,
        processors=148,
        shared_bytes=227 * 1024,
        rates=Rates(megahertz=1900, products=1024, cache_bytes=32, memory_bytes=8e6),
    ),
    Gpu(
        name="sm_120a",
        chips="NVIDIA RTX 50 series, RTX PRO 6000",
        aliases=("sm_120", "rtx5060", "rtx5070", "rtx5080", "rtx5090", "rtxpro6000"),
        driver="cuda",
        features="+ptx88",
        kernel="pipelined",
        instructions=instructions.BLACKWELL_RTX,
        wave_size=32,
        processors=170,
        shared_bytes=99 * 1024,
        rates=Rates(megahertz=2400, products=1024, cache_bytes=16, memory_bytes=1.8e6),
    ),
)


def find_target(name: str) -> Target:
    """The target called `name`, ignoring letter case, spaces, hyphens and underscores."""
    for target in TARGETS:
        if _squash(name) in map(_squash, (target.name, *target.aliases, *_stood_in_for(target))):
            return target
    supported = ", ".join(target.name for target in TARGETS)
    raise CompileError(f"unknown target '{name}'; the supported targets are {supported}")


def notice_for(name: str) -> str | None:
    """What to tell someone who asks for `name`, if they will get another chip's code."""
    target = find_target(name)
    if _squash(name) not in map(_squash, _stood_in_for(target)):
        return None
    dropped = " and ".join(each for each in _stood_in_for(target) if each.startswith("gfx"))
    return f"{name} compiles for {target.name} ({target.chips}): LLVM has dropped {dropped}"


def _stood_in_for(target: Target) -> tuple[str, ...]:
    return target.stands_in_for if isinstance(target, Gpu) else ()


def _squash(name: str) -> str:
    return "".join(character for character in name.lower() if character not in " -_")
