"""Series of solves: the frontier, what would fit, and set-ups."""
