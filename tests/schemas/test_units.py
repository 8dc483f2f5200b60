import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan import InputError
from meshplan.schemas.units import format_bytes, format_seconds, parse_bytes


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("1.5 kb", 1500), ("1.5Ki", 1536), (" 2 TiB ", 2**41), ("12 bytes", 12), (8e9, 8 * 10**9)],
)
def test_sizes(text, size_bytes):
    assert parse_bytes(text) == size_bytes


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GiB", "8 gigs", "nan", "1e999", True])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError):
        parse_bytes(text)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**55))
def test_a_minimum_as_printed_is_a_budget_that_fits(size_bytes):
    assert size_bytes <= parse_bytes(format_bytes(size_bytes, round_up=True)) <= size_bytes * 1.01


def test_formats():
    assert [format_bytes(n) for n in (0, 1023, 1536, 40 * 2**30)] == [
        "0 B", "1023 B", "1.50 KiB", "40.00 GiB",
    ]  # fmt: skip
    assert [format_seconds(s) for s in (0, 3e-9, 4.2e-6, 0.25, 0.99999, 12345.6)] == [
        "0 s", "3 ns", "4.200 us", "250.0 ms", "1.000 s", "12,346 s",
    ]  # fmt: skip
