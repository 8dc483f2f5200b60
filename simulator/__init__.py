"""What a plan means, and what it costs.

`cost` prices ops and collectives, for the solver and the verifier alike. `verifier` replays a plan.
`transfer` carries one over to a similar graph, and `timeline` lays one out in time.
`pipeline` cuts a graph into stages, and replays their schedule.
"""

from meshplan.simulator.pipeline.replay import verify
from meshplan.simulator.verifier.replay import Replay

__all__ = ["Replay", "verify"]
