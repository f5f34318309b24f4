"""The ops that are registered with PyTorch, each a layer that the pipeline compiles."""
