"""Spares Python's garbage collector the millions of small objects that a solve makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# At the usual rate, collecting doubles the time to solve, or to read a graph or a plan.
PATIENT_THRESHOLDS = (2_000_000, 5, 5)


@contextmanager
def patient_collector() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(*PATIENT_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
