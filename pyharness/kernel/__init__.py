"""The journaled step, and the run that is a tree of them."""
