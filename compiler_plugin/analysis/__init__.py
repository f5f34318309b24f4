"""Answers questions about ops: for the planners, which do not import them, and of stock IREE."""
