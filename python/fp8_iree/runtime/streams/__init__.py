"""Runs compiled kernels on a CUDA stream of the caller's, which IREE's runtime cannot do."""
