"""Times kernels, and tunes them."""
