"""Runs compiled kernels on the caller's CUDA or HIP stream, which IREE's runtime cannot do."""
