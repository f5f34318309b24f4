"""Checks programs without their hardware: the float64 reference, and the simulator."""
