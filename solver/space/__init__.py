"""The search space of a request: every choice that a plan can make, with its price."""
