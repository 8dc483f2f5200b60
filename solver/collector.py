"""Spares Python's garbage collector the millions of small objects that a solve makes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# At the usual rate, collecting doubles the time to solve, or to read a graph or a plan.
PATIENT_THRESHOLDS = (2_000_000, 5, 5)
# A graph, its analysis and its plan have fewer objects than this for each op, and none is garbage.
OBJECTS_PER_OP = 64


@contextmanager
def patient_collector(op_count: int = 0) -> Iterator[None]:
    """Collects rarely, and for a graph of so many ops not before its plan is written."""
    usual, (objects, *older) = gc.get_threshold(), PATIENT_THRESHOLDS
    gc.set_threshold(max(usual[0], objects, OBJECTS_PER_OP * op_count), *older)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
