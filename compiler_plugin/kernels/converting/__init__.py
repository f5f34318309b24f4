"""The loader for operands that are not stored as their tiles want them. Every kernel shares it."""
