"""Quantised weights, the layers that hold them, and the conversion of a model."""
