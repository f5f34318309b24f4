"""Loads and runs compiled programs. Nothing here needs the compiler."""
