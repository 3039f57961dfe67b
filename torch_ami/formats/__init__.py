"""Saved policies and checkpoints: reading, writing and migrating them. docs/formats.md has the schema."""
