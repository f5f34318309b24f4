"""The benchmark and the tuner. Both time kernels through PyTorch's profiler, and need it."""
