"""The prices of the host's memory, and of copies over the link to it."""

from meshplan.schemas.devices import Devices


class HostPrices:
    """The host as one device sees it. `target` is a graph's."""

    def __init__(self, devices: Devices, target: str) -> None:
        assert devices.host is not None
        self._devices, self._is_pinned = devices, target == "cuda"
        self.memory_bytes = devices.host.memory_bytes
        self.bytes_per_s = devices.host.bandwidth_bytes_per_s

    def link_s(self, size_bytes: int) -> float:
        return size_bytes / self.bytes_per_s

    def local_s(self, size_bytes: int) -> float:
        """What a background copy takes from compute: its launch, and its use of the memory bus."""
        return self._devices.launch_s + size_bytes / self._devices.memory_bandwidth_bytes_per_s

    def staging_s(self, size_bytes: int, is_updated: bool) -> float:
        """The time to fetch a tensor that rests on the host for one op, and to put it back."""
        return (1 + is_updated) * (self._devices.launch_s + self.link_s(size_bytes))

    def held_bytes(self, size_bytes: int) -> int:
        """What a tensor takes there. PyTorch rounds pinned memory up to a power of two."""
        return 1 << (size_bytes - 1).bit_length() if self._is_pinned and size_bytes else size_bytes
