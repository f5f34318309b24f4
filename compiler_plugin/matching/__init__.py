"""Reads linalg as scalar expressions over indexed tensors, to recognise matmuls in it."""
