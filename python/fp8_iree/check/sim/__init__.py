"""Runs a program's GPU kernels in numpy, with checks that no GPU makes. See docs/simulator.md."""
