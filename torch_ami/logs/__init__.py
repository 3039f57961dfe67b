"""Experience that was recorded elsewhere, or earlier."""
