"""The kit of parts from which kernels are assembled. Each part has one role, and no kernel."""
