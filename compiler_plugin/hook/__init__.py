"""The compiler as a plugin of stock `iree-compile`, which pipes each dispatch through it.

A dispatch is a function that loads tensors from bindings, computes in linalg, and stores. The usual
passes turn a copy of it into calls of kernels. If one call is all that is left between the loads
and the stores, its kernel takes the function's place.
"""
