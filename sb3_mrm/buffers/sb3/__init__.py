"""What exists for SB3's own algorithms and for code written against SB3's buffers."""
