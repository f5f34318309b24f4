"""Loads checkpoints into models."""
