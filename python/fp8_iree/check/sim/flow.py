"""Orders a kernel's blocks so that lanes which have diverged meet again."""

from graphlib import TopologicalSorter
from heapq import heappop, heappush

from iree.compiler import ir


def in_flow_order(region: ir.Region) -> list[ir.Block]:
    """The blocks as they are written, except that each follows all the forward branches to it.

    MLIR merges equal blocks into the first of them, which may then precede a branch to it.
    """
    blocks = list(region.blocks)
    numbers = {block: number for number, block in enumerate(blocks)}
    successors = [[numbers[to] for to in block.successors] for block in blocks]
    sorter = TopologicalSorter(_forward_predecessors(successors))
    sorter.prepare()
    ordered: list[ir.Block] = []
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heappush(ready, number)
        sorter.done(first := heappop(ready))
        ordered.append(blocks[first])
    return ordered


def _forward_predecessors(successors: list[list[int]]) -> dict[int, list[int]]:
    """For each reachable block, those that branch to it, except from a loop that it heads."""
    predecessors: dict[int, list[int]] = {0: []}
    path = {0: iter(successors[0])}
    while path:
        block = next(reversed(path))
        if (to := next(path[block], None)) is None:
            del path[block]
        elif to not in path:
            if to not in predecessors:
                path[to] = iter(successors[to])
            predecessors.setdefault(to, []).append(block)
    return predecessors
