"""Loads checkpoints into models, and saves them."""
