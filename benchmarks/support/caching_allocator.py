"""A model of PyTorch's CUDA caching allocator, with its default settings or expandable segments.

It follows the rules of `c10/cuda/CUDACachingAllocator.cpp`: sizes are rounded, each stream has a
pool of small and one of large blocks, the best fit is split, neighbours merge when freed, and the
cache is given back to the device only when that has no more memory.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

MIB = 2**20
GRAIN, LARGEST_SMALL, SMALL_SEGMENT = 512, MIB, 2 * MIB
LARGEST_PACKED, PACKED_SEGMENT, LARGE_GRAIN = 10 * MIB, 20 * MIB, 2 * MIB
_BY_SIZE, _BY_ADDRESS = attrgetter("size", "address"), attrgetter("address")


class OutOfMemoryError(Exception):
    pass


@dataclass(eq=False)
class Pool:
    is_small: bool
    cached: list["Block"] = field(default_factory=list)
    """By size, and then by address."""
    unmapped: list["Block"] = field(default_factory=list)
    """By address."""

    @property
    def page(self) -> int:
        return SMALL_SEGMENT if self.is_small else PACKED_SEGMENT


@dataclass(eq=False, repr=False)
class Block:
    pool: Pool
    address: int
    size: int
    is_expandable: bool
    is_mapped: bool = True
    is_used: bool = False
    left: "Block | None" = None
    right: "Block | None" = None

    @property
    def reach(self) -> int:
        """The size to which it can grow."""
        return self.size + (self.right.size if self.right and not self.right.is_mapped else 0)


class CachingAllocator:
    """`cap_bytes` acts as `set_per_process_memory_fraction` does."""

    def __init__(self, cap_bytes: int, expands: bool = False) -> None:
        self.cap_bytes, self.expands = cap_bytes, expands
        self.reserved_bytes = self.peak_reserved_bytes = self.retries = 0
        self._pools: defaultdict[Hashable, list[Pool]] = defaultdict(
            lambda: [Pool(False), Pool(True)]
        )
        self._next_address = 0

    def allocate(self, size_bytes: int, stream: Hashable = 0) -> Block:
        size = _rounded(max(size_bytes, 1), GRAIN)
        pool = self._pools[stream][size <= LARGEST_SMALL]
        block = self._best_fit(pool, size) or self._from_device(pool, size)
        if block is None:
            self.retries += 1
            self.empty_cache()
            block = self._from_device(pool, size)
        if block is None:
            raise OutOfMemoryError(f"{size} bytes, with {self.reserved_bytes} reserved")
        _take(block)
        if block.size - size >= (GRAIN if pool.is_small or self.expands else LARGEST_SMALL + 1):
            _put(_split(block, size))
        block.is_used = True
        return block

    def free(self, block: Block) -> None:
        block.is_used = False
        _put(_merged(block))

    def empty_cache(self) -> None:
        """Whole segments go back to the device, and whole pages of those that are expandable."""
        for block in [b for pools in self._pools.values() for pool in pools for b in pool.cached]:
            if block.is_expandable:
                self._unmap(block)
            elif block.left is block.right is None:
                _take(block)
                self.reserved_bytes -= block.size

    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        blocks, at = pool.cached, bisect_left(pool.cached, (size, 0), key=_BY_SIZE)
        # A block that could grow is passed over for a larger one that could not.
        while (
            at + 1 < len(blocks)
            and blocks[at].is_expandable
            and blocks[at + 1].reach < blocks[at].reach
        ):
            at += 1
        return blocks[at] if at < len(blocks) else None

    def _from_device(self, pool: Pool, size: int) -> Block | None:
        segment = pool.page if size < LARGEST_PACKED else _rounded(size, LARGE_GRAIN)
        if self.reserved_bytes + segment > self.cap_bytes:
            return None
        if not self.expands:
            self._reserve(segment)
            return _put(self._segment(pool, segment))
        block = self._lowest_room(pool, size)
        if not block.is_mapped:
            block = self._map(block, size)
        while block and block.size < size:
            assert block.right is not None
            block = self._map(block.right, size - block.size)
        return block

    def _lowest_room(self, pool: Pool, size: int) -> Block:
        for gap in pool.unmapped:
            first = gap.left if gap.left and not gap.left.is_used else gap
            room, block = 0, first
            while room < size and block and not block.is_used:
                room, block = room + block.size, block.right
            if room >= size:
                return first
        addresses = _rounded(max(self.cap_bytes * 9 // 8, size), pool.page)
        return _put(self._segment(pool, addresses))

    def _segment(self, pool: Pool, size: int) -> Block:
        address = _rounded(self._next_address, PACKED_SEGMENT)
        self._next_address = address + size
        return Block(pool, address, size, self.expands, is_mapped=not self.expands)

    def _map(self, gap: Block, size: int) -> Block | None:
        size = min(_rounded(size, gap.pool.page), gap.size)
        if self.reserved_bytes + size > self.cap_bytes:
            return None
        _take(gap)
        if size < gap.size:
            _put(_split(gap, size))
        gap.is_mapped = True
        self._reserve(size)
        return _put(_merged(gap))

    def _unmap(self, block: Block) -> None:
        page = block.pool.page
        start, end = _rounded(block.address, page), (block.address + block.size) // page * page
        if start >= end:
            return
        _take(block)
        if end < block.address + block.size:
            _put(_split(block, end - block.address))
        if start > block.address:
            before, block = block, _split(block, start - block.address)
            _put(before)
        block.is_mapped = False
        self.reserved_bytes -= block.size
        _put(_merged(block))

    def _reserve(self, size: int) -> None:
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def _shelf(block: Block) -> tuple[list[Block], Callable[[Block], Any]]:
    return (block.pool.cached, _BY_SIZE) if block.is_mapped else (block.pool.unmapped, _BY_ADDRESS)


def _put(block: Block) -> Block:
    blocks, key = _shelf(block)
    insort(blocks, block, key=key)
    return block


def _take(block: Block) -> None:
    blocks, key = _shelf(block)
    del blocks[bisect_left(blocks, key(block), key=key)]


def _split(block: Block, size: int) -> Block:
    """Cuts the block down to this size, and returns the rest."""
    rest = Block(block.pool, block.address + size, block.size - size, block.is_expandable)
    rest.is_mapped, rest.left, rest.right = block.is_mapped, block, block.right
    if block.right:
        block.right.left = rest
    block.size, block.right = size, rest
    return rest


def _merged(block: Block) -> Block:
    for other in (block.left, block.right):
        if other and not other.is_used and other.is_mapped == block.is_mapped:
            _take(other)
            first, second = (other, block) if other is block.left else (block, other)
            block.address, block.size = first.address, first.size + second.size
            block.left, block.right = first.left, second.right
            if block.left:
                block.left.right = block
            if block.right:
                block.right.left = block
    return block
