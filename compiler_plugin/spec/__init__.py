"""Formats, tensors and problems, as plain data that imports no other part of the compiler."""
