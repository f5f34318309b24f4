"""An attention as plain data: all that choosing its kernel may depend on."""

from dataclasses import dataclass

#: An attention's axes: the batch, the heads of keys, the heads of queries that share one of those,
#: the queries, the keys, a key's features, and a value's.
AXES = ("b", "h", "q", "m", "n", "d", "e")
#: The sizes of head that kernels take. A smaller head is padded to one.
HEAD_SIZES = (64, 128, 256)


@dataclass(frozen=True)
class AttentionProblem:
    #: The size of each of `AXES`, or `None` where it is dynamic.
    sizes: tuple[int | None, ...]
    #: The formats of the queries, the keys and the values.
    elements: tuple[str, str, str]
    #: The most consecutive keys for which every block scale stays the same, or 0 for all of them.
    scale_block: int
    #: Whether later queries see more keys, as under a causal mask with no window.
    is_triangular: bool
    #: Whether a step's scores each load a value of their own, as from a mask that is a tensor.
    loads_by_key: bool

    def size(self, axis: str) -> int | None:
        return self.sizes[AXES.index(axis)]

    def head(self, axis: str) -> int:
        """The size of D or of E, which is static."""
        return self.size(axis) or 0

    @property
    def rows(self) -> int | None:
        """The queries of all the heads that share one head of keys. A tile takes some of these."""
        heads, queries = self.size("q"), self.size("m")
        return heads and queries and heads * queries
