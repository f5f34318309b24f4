"""Builds the MLIR of the compiler's standard layers, for the benchmark and the PyTorch ops."""

from functools import partial

from compiler_plugin.layers import Layer
from fp8_iree.compiler import cache, workers


def layer_source(layer: Layer) -> bytes:
    """The layer as MLIR bytecode. It is cached, so that it is available with no compiler."""
    build = partial(workers.run, "compiler_plugin.layers.build:bytecode", layer)
    return cache.fetch(layer, b"", build)
