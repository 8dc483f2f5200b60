"""The verifier's host: what it holds, and the queue of copies on the link to it."""

from collections.abc import Iterable
from typing import NamedTuple

from meshplan.schemas.request import Request
from meshplan.simulator.cost.host import HostPrices
from meshplan.simulator.verifier.ledger import Allocation
from meshplan.simulator.verifier.violations import Violation, require


class HostTransfer(NamedTuple):
    """A copy to or from the host, with the times at which the link takes it up and is done."""

    source: Allocation
    target: Allocation
    begins_s: float
    ends_s: float


class Host:
    """The link carries one copy at a time, in the order of their starts."""

    def __init__(self, request: Request, target: str) -> None:
        self._request, self._target = request, target
        self.transfers: dict[int, HostTransfer] = {}
        self.peak_bytes = 0
        self._held: dict[Allocation, int] = {}
        self.held_bytes = 0

    @property
    def prices(self) -> HostPrices:
        require(self._request.may_offload, Violation.offload_forbidden)
        return HostPrices(self._request.devices, self._target)

    def __contains__(self, buffer: Allocation) -> bool:
        return buffer in self._held

    def holds_none_of(self, buffers: Iterable[Allocation]) -> bool:
        return self._held.keys().isdisjoint(buffers)

    def hold(self, buffer: Allocation, size_bytes: int, copies: int = 1) -> None:
        prices = self.prices
        self._held[buffer] = copies * prices.held_bytes(size_bytes)
        self.held_bytes += self._held[buffer]
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        require(self.peak_bytes <= prices.memory_bytes, Violation.host_full, buffer.tensor)

    def release(self, buffer: Allocation) -> None:
        self.held_bytes -= self._held.pop(buffer, 0)

    def send(self, source: Allocation, target: Allocation, now_s: float) -> None:
        assert target.owner is not None
        begins_s = max([now_s, *(transfer.ends_s for transfer in self.transfers.values())])
        ends_s = begins_s + self.prices.link_s(source.size_bytes + target.size_bytes)
        self.transfers[target.owner] = HostTransfer(source, target, begins_s, ends_s)
        target.is_arriving = True
        source.transfers += 1

    def wait(self, value: int, now_s: float) -> float:
        """Ends a copy. Returns how long compute stalls for it."""
        source, target, _, ends_s = self.transfers.pop(value)
        target.is_arriving = False
        source.transfers -= 1
        return max(0.0, ends_s - now_s)
