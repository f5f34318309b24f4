"""The compiler's layers as programs, for the benchmark and the PyTorch ops."""

from compiler_plugin.layers import Layer
from fp8_iree import cache
from fp8_iree.errors import from_compiler


def layer_source(layer: Layer) -> bytes:
    """The layer as MLIR bytecode. It is cached, so that a machine with no compiler can ask."""

    def build() -> bytes:
        with from_compiler():
            from compiler_plugin.layers.build import bytecode

            return bytecode(layer)

    return cache.fetch(layer, b"", build)
