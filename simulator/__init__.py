"""What a plan means: layouts, strategies, prices and the verifier."""

from meshplan.simulator.verifier.replay import Replay, verify

__all__ = ["Replay", "verify"]
