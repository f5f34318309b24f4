"""Wrappers for single instructions, which know nothing of tiles or kernels."""
