"""Models from PyTorch, JAX and ONNX: what IREE's own importers refuse, or get wrong."""
