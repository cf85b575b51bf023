"""Episodes on their way into a buffer and out of it."""
