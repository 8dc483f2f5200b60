"""General methods on plain arrays: a program, its LP, branching, CP-SAT; sequencing; packing."""

MOST_TOTAL_BYTES = 2**60
"""The limit on the sum of all sizes in a problem, so that the engines' sums fit in 64 bits."""

LEAST_SECONDS_TO_COMPILE = 10.0
"""A solve with less time calls no search's kernels, in case they have yet to be compiled."""

OPTIMAL_GAP = 1e-4
"""An answer this close to its bound counts as optimal."""

ROUNDING = 1e-9
"""Two sums of the same terms in another order differ by less than this share."""

PROVED_MEMORY_GAP = 0.01
"""A least memory this close to its bound counts as proved."""

STATE_STEPS = 8
"""The optimizer's state goes to the host in so many steps."""


class UnsoundBoundWarning(RuntimeWarning):
    """A bound was above a real schedule, which shows a fault in the solver."""
