"""Parts that move a tile of a tensor from global memory into a stage of shared memory."""
