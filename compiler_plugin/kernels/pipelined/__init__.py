"""The kernel for MFMA and mma.sync, in which every wave both loads and multiplies."""
