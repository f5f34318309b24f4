"""The sizes and alignments that TMA and its barriers have, on every chip that has them."""

#: The widest row that TMA swizzles, and the bytes after which that swizzle repeats.
ROW_BYTES = 128
SWIZZLE_ALIGNMENT = 1024
TENSOR_MAP_BYTES = 128
#: A tensor's address, and the stride of its rows, are multiples of this.
TMA_ALIGNMENT = 16
BARRIER_BYTES = 8
