"""Quantises and sparsifies numpy arrays."""
