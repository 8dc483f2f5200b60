"""The model of PyTorch's allocator, against cases worked out from that allocator's source."""

import pytest

from benchmarks.support.caching_allocator import MIB, CachingAllocator, OutOfMemoryError


@pytest.mark.parametrize(
    ("sizes", "reserved_mib", "expanded_mib"),
    [([1] * 4096, 2, 2), ([1] * 4097, 4, 4), ([7 * MIB] * 5, 60, 40), ([21 * MIB] * 2, 44, 60)],
)
def test_requests_are_rounded_and_packed(sizes, reserved_mib, expanded_mib):
    for expands, expected_mib in ((False, reserved_mib), (True, expanded_mib)):
        allocator = CachingAllocator(2**30, expands)
        for size in sizes:
            allocator.allocate(size)
        assert allocator.reserved_bytes == expected_mib * MIB


def test_another_streams_blocks_serve_only_once_the_cache_is_emptied():
    allocator = CachingAllocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB, "side"))
    allocator.allocate(30 * MIB)
    assert (allocator.reserved_bytes, allocator.retries) == (90 * MIB, 0)
    allocator.allocate(30 * MIB)
    assert (allocator.reserved_bytes, allocator.retries) == (60 * MIB, 1)


def test_a_small_tensor_pins_a_whole_segment_but_only_a_page_of_an_expandable_one():
    def reserved_mib(expands):
        allocator = CachingAllocator(200 * MIB, expands)
        allocator.free(allocator.allocate(120 * MIB))
        first = allocator.allocate(60 * MIB)
        allocator.allocate(2 * MIB)
        allocator.free(first)
        allocator.allocate(160 * MIB)
        return allocator.reserved_bytes / MIB

    assert reserved_mib(expands=True) == 180  # the small tensor shares its page with the large one
    with pytest.raises(OutOfMemoryError):
        reserved_mib(expands=False)
