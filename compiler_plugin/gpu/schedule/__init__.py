"""Parts that say which tile, and which range of K, a workgroup takes."""
