"""Puts the compiler's record of each matmul and quantiser into words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fp8_iree.compiler.request import Request
from fp8_iree.runtime.signature import Signature


def signatures(request: Request) -> list[Signature]:
    """Plan the request's program without building any kernel, and give each function's record."""
    records = request.run("compiler_plugin.driver:describe")
    return [Signature.parse(name, text) for name, text in records.items()]


def render(functions: Sequence[Signature]) -> str:
    lines = []
    for function in functions:
        lines.append(f"{function}  on {function.target}")
        for matmul in function.matmuls:
            lines.append(f"  matmul at {matmul['location']}")
            lines += [f"    {label + ':':<14}{text}" for label, text in _facts(matmul)]
        for attention in function.attentions:
            lines.append(f"  attention at {attention['location']}")
            lines += [f"    {label + ':':<14}{text}" for label, text in _attention_facts(attention)]
        if not (function.matmuls or function.attentions):
            lines.append("  no matmuls")
        for quantiser in function.quantisers:
            lines.append(f"  quantiser at {quantiser['location']}")
            lines += [f"    {label + ':':<14}{text}" for label, text in _quantiser_facts(quantiser)]
    return "\n".join(lines)


def _epilogue_facts(op: dict[str, Any]) -> Iterator[tuple[str, str]]:
    fused = [name + f" (x{count})" * (count > 1) for name, count in Counter(op["fused"]).items()]
    yield "fused", ", ".join(fused) or "nothing"
    if op["inputs"]:
        yield "reading", ", ".join(op["inputs"])
    yield "writing", ", ".join(op["results"])


def _attention_facts(attention: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "left_to_iree" in attention:
        yield "left to IREE", attention["left_to_iree"]
        return
    sizes = attention["sizes"].items()
    yield "sizes", ", ".join(f"{axis} = {'?' if size is None else size}" for axis, size in sizes)
    yield "operands", ", ".join(attention["operands"])
    sides = {"first": "before", "end": "after"}
    if skipped := " and ".join(sides[bound] for bound in attention["bounds"]):
        yield "skipping", f"the keys {skipped} those that a tile's queries see"
    yield from _epilogue_facts(attention)
    for kernel in attention["kernels"]:
        (rows, keys), split = (
            kernel["tile"],
            ", for few rows, with the keys split" * kernel["splits_keys"],
        )
        yield "kernel", f"{kernel['instruction']} on {rows} rows by {keys} keys{split}"
    yield from (("slow", warning) for warning in attention["warnings"])


def _quantiser_facts(quantiser: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "left_to_iree" in quantiser:
        yield "left to IREE", quantiser["left_to_iree"]
        return
    yield "M x N", quantiser["shape"]
    yield from _epilogue_facts(quantiser)
    yield from (("note", remark) for remark in quantiser["remarks"])


def _facts(matmul: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "left_to_iree" in matmul:
        yield "left to IREE", matmul["left_to_iree"]
        return
    yield "M x N x K", matmul["shape"]
    if "batch" in matmul:
        count = "?" if matmul["batch"] is None else matmul["batch"]
        if matmul["groups"]:
            yield "groups", f"{count}, whose {matmul['groups']} are read on the device"
        else:
            yield "batch", str(count)
    yield (
        "operands",
        " x ".join(matmul["operands"]) + ", with a pair of right operands" * matmul["paired"],
    )
    if matmul["block_scales"]:
        yield "block scales", " x ".join(matmul["block_scales"])
    if matmul["zero_points"]:
        yield "zero points", ", ".join(matmul["zero_points"])
    yield "accumulate", matmul["accumulate"]
    yield from _epilogue_facts(matmul)
    for kernel in matmul["kernels"]:
        tile = "x".join(map(str, kernel["tile"]))
        when = (
            f", when {kernel['when']}"
            if kernel["when"]
            else ", otherwise" * (len(matmul["kernels"]) > 1)
        )
        yield "kernel", f"{kernel['instruction']} on {tile} tiles{when}"
        yield "  config", kernel["config"]
    if not matmul["kernels"]:
        yield "kernel", "a matmul of widened operands, since a CPU has no matrix unit for these"
    for remark in matmul["remarks"]:
        yield "note", remark
    for warning in matmul["warnings"]:
        yield "slow", warning
