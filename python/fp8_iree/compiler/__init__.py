"""Asks the compiler for a program: requests, worker processes, the cache and tuning results."""
