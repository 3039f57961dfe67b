"""Learning from logs alone."""
