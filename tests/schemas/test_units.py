import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan import InputError, JobRequest
from meshplan.schemas.units import (
    format_bytes,
    format_seconds,
    parse_bytes,
    parse_length,
    parse_price,
    parse_seconds,
    parse_tokens,
)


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


@pytest.mark.parametrize(
    ("parse", "text", "number"),
    [
        *((parse_seconds, *c) for c in [("30s", 30), ("2m", 120), ("1h 30min", 5400), (" 7 ", 7)]),
        *((parse_seconds, *c) for c in [("500ms", 0.5), ("2 minutes", 120), (0.25, 0.25)]),
        *((parse_length, *c) for c in [("128k", 131072), ("1.5K", 1536), ("8,192", 8192)]),
        *((parse_tokens, *c) for c in [("15T", 15e12), ("1.5b", 1.5e9), (2e10, 2e10)]),
        (parse_length, "1M", 2**20),
        (parse_price, "$2.50", 2.5),
    ],
)
def test_numbers_as_people_write_them(parse, text, number):
    assert parse(text) == number


@pytest.mark.parametrize("parse", [parse_seconds, parse_length, parse_tokens, parse_price])
@pytest.mark.parametrize("text", ["", "-1", "nan", "1,5", "soon", "2 m x", True, "9" * 5000])
def test_what_is_no_number_is_refused_with_an_example(parse, text):
    with pytest.raises(InputError, match="Write "):
        parse(text)


def test_a_request_takes_a_duration():
    assert JobRequest.of("0" * 64, "h100", None, "2m", {}).time_limit_s == 120
    with pytest.raises(InputError, match="time_limit_s: 'soon' is no duration"):
        JobRequest.of("0" * 64, "h100", None, "soon", {})
