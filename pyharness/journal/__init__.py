"""Events, and the stores that keep them."""
