"""Carries a solved plan's decisions over to a similar graph, with no solve."""

from meshplan.simulator.transfer.api import transfer

__all__ = ["transfer"]
