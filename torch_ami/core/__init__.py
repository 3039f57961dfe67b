"""What every other part stands on: spaces, argument checks, saved state and statistics."""
