"""The fp8 ops: builders, typed views and verifiers."""
