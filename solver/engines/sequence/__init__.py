"""Orders the runs of a graph's nodes, some more than once, to fit a budget at the least cost."""

from meshplan.solver.engines.sequence.problem import SequencingProblem
from meshplan.solver.engines.sequence.search import Sequenced, sequence

__all__ = ["Sequenced", "SequencingProblem", "sequence"]
