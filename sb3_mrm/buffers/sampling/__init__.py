"""Which stored transitions make up a batch, and with what weights."""
