"""Online regression oracles, which estimate each base policy's value."""
