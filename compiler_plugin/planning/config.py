"""One kernel's tile sizes and schedule, and the text form in which users pin one."""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from compiler_plugin.errors import CompileError

#: The words that each named choice allows.
CHOICES = {
    "schedule": ("cooperative", "pingpong", "streaming"),
    "scheduler": ("static", "dynamic", "streamk"),
    "accumulator": ("registers", "tensor"),
    "loader": ("tma", "copy"),
    "writer": ("tma", "direct"),
}
_SWITCHES = ("swap", "ragged", "unpack")


@dataclass(frozen=True)
class KernelConfig:
    """The choice of a kernel's tile and parts.

    Each of the parts in `planning.parts` names the few fields that it obeys, and has their rules.
    M and N here are the kernel's, which `swap` exchanges with the program's.
    """

    tile_m: int
    tile_n: int
    #: Elements of K that one stage of shared memory holds.
    tile_k: int
    stages: int
    #: The grid of consumers that share a tile: warpgroups with wgmma, and single waves otherwise.
    groups_m: int = 1
    groups_n: int = 1
    #: Cooperative consumers multiply together. Ping-pong ones take turns at the matrix unit:
    #: warpgroups with a tile each, and AMD's waves within every step. Streaming waves load their
    #: own columns of the right operand straight to registers.
    schedule: str = "cooperative"
    scheduler: str = "static"
    #: This many workgroups share a tile, and each sums a range of K. On Hopper they form a cluster.
    split_k: int = 1
    #: Workgroups in a cluster that own neighbouring tiles and multicast their common operand. With
    #: tcgen05, two along M are a pair, and each holds half of it.
    cluster_m: int = 1
    cluster_n: int = 1
    loader: str = "copy"
    writer: str = "direct"
    #: Compute the transposed product, so that a small M lies along the instruction's free N.
    swap: bool = False
    #: Tiles are visited in bands of this many rows of tiles, which keeps operands in L2.
    band: int = 16
    #: Warpgroups that load. More than one are of use only to convert an operand.
    producers: int = 1
    #: Take a dynamic K whose rows are not whole 16-byte chunks, which is slower for any K.
    ragged: bool = False
    #: Copy the narrow left operand as it is stored, and widen it in the consumers' registers.
    unpack: bool = False
    #: Where the sums are while the matrix unit adds to them. Tensor memory means tcgen05.
    accumulator: str = "registers"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in CHOICES:
                if value not in CHOICES[name]:
                    allowed = ", ".join(CHOICES[name])
                    raise CompileError(f"config: {name} must be one of {allowed}, not '{value}'")
            elif name not in _SWITCHES and not (isinstance(value, int) and value > 0):
                wanted = "a positive integer below a million"
                raise CompileError(f"config: {name} must be {wanted}, not '{value}'")

    @property
    def groups(self) -> int:
        return self.groups_m * self.groups_n

    def of_results(self, right_operands: int) -> KernelConfig:
        """The configuration with the results' tile, whose columns the right operands share."""
        return replace(self, tile_n=self.tile_n // right_operands)

    def changes(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = vars(self)
        return {f.name: values[f.name] for f in fields(self) if values[f.name] != f.default}

    def __str__(self) -> str:
        return ",".join(f"{name}={str(value).lower()}" for name, value in self.changes().items())

    @staticmethod
    def parse(text: str) -> KernelConfig:
        """Read `name=value,name=value`, as `str` writes it."""
        values: dict[str, Any] = {}
        for item in text.replace(",", " ").split():
            name, _, word = item.partition("=")
            if name in _SWITCHES:
                if word.lower() not in ("true", "false"):
                    raise CompileError(f"config: {name} must be true or false, not '{word}'")
                values[name] = word.lower() == "true"
            else:
                values[name] = int(word) if word.isdecimal() and len(word) <= 6 else word
        known = {field.name: field.default for field in fields(KernelConfig)}
        if unknown := values.keys() - known.keys():
            raise CompileError(f"config: no field '{min(unknown)}'; there are {', '.join(known)}")
        if missing := [name for name in known if known[name] is MISSING and name not in values]:
            raise CompileError(f"config: {', '.join(missing)} must be given")
        return KernelConfig(**values)


@dataclass(frozen=True)
class Variant:
    """A kernel, and the inclusive ranges of a dynamic M that it is for. No range means any M."""

    config: KernelConfig
    rows: tuple[tuple[int, int], ...] = ()
