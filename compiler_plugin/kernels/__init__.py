"""The kernels that the `tile` pass builds, each assembled from the parts in `gpu/`."""
