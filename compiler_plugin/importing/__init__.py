"""Imports PyTorch, JAX and ONNX models, where IREE's own importers refuse them or are wrong."""
