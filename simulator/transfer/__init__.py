"""Carries a solved plan's decisions over to a similar graph, with no solve.

`precedent` and `tasks` read the old plan and the new graph, `matching` pairs their ops, `layouts`
and `schedule` follow the old decisions where they can, and `writing` makes the steps.
"""

from meshplan.simulator.transfer.api import transfer

__all__ = ["transfer"]
