"""The time that a phase takes, as its steps add to it."""

from dataclasses import dataclass

from meshplan.simulator.cost.prices import Prices, phase_time_s


@dataclass
class PhaseTime:
    """The seconds that one pass through a phase spends."""

    traffic_s: list[float]
    compute_s: float = 0.0
    recompute_s: float = 0.0
    blocking_s: float = 0.0
    background_s: float = 0.0
    launches: int = 0

    @property
    def busy_s(self) -> float:
        return self.compute_s + self.recompute_s + self.blocking_s

    def device_s(self, prices: Prices) -> float:
        """The time until compute and the network are both done."""
        return phase_time_s(self.busy_s, prices.queues_s(self.traffic_s, self.background_s))

    def starved_s(self, prices: Prices) -> float:
        """How much longer than that the host takes to issue the kernels."""
        return max(0.0, self.launches * prices.dispatch_s - self.device_s(prices))
