"""General methods on plain arrays: an integer program, its LP and CP-SAT; sequencing; packing."""

MOST_TOTAL_BYTES = 2**60
"""The limit on the sum of all sizes in a problem, so that the engines' sums fit in 64 bits."""
