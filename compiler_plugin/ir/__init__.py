"""A thin typed layer over MLIR's Python bindings."""
