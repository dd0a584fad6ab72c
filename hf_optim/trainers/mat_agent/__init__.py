"""MAT-Agent: multi-label training that switches its own recipe."""
