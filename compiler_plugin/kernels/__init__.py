"""The parts that the `tile` pass assembles into kernels."""
