"""Orders the runs of a graph's nodes, some more than once, to fit a budget at the least cost.

`greedy` keeps the order and adds repeats, which needs no kernel and often meets the `bounds`. Then
`search` anneals, with a `chain` of `moves` on each core.
"""

from meshplan.solver.engines.sequence.problem import SequencingProblem
from meshplan.solver.engines.sequence.search import Sequenced, sequence

__all__ = ["Sequenced", "SequencingProblem", "sequence"]
