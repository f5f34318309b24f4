"""From `vector.contract` to matrix instructions, one file an instruction family."""
