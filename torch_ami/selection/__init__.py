"""Policy selection: arrays of returns in, decisions out. docs/verdict.md has the equations and the citations."""
