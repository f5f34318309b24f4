"""Parts that turn a thread's finished sums into results."""
