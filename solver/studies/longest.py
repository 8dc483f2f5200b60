"""The longest sequence that fits. Each length needs its own capture, which the driver makes.

Lengths are tried on the leanest set-up, and then the fastest set-up is sought for the longest.
"""

import math
from collections.abc import Mapping

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.studies import SetupRequest, SetupSearch
from meshplan.solver.studies.largest import LENGTH_BITS, Check, Ladder, check_s, largest_of
from meshplan.solver.studies.setups import resolve_search, rows_to_capture

# For a model that names no longest length: the first to try, and the last.
USUAL_LENGTH, MOST_LENGTH = 2**11, 2**24
LENGTH_UNIT = 64

Tried = Mapping[int, SetupSearch]
"""By length, the searches that have ended, in the order in which they were made."""


class LengthSearch:
    """Says what to try next, up to `most` tokens. Like a study, it never changes."""

    def __init__(
        self, asked: SetupRequest, most: int | None, is_models: bool, rows: int | None = None
    ) -> None:
        request = resolve_search(asked)
        self._asked, self._count = asked, request.devices.count
        self._first, self._is_models = most or USUAL_LENGTH, is_models and bool(most)
        unit = math.lcm(LENGTH_UNIT, 2 * self._count)
        self._ladder = Ladder(unit, most or MOST_LENGTH, LENGTH_BITS)
        self.lean = _leanest(asked, request, rows)
        self.captured_rows = rows_to_capture(self.lean, request, rows)

    def next_length(self, tried: Tried) -> int | None:
        """None at the end, and once a search has failed or was stopped."""
        checks = _checks(tried)
        return self._ladder.next_size(checks, self._first) if len(checks) == len(tried) else None

    def check(self, length: int, graph: Graph) -> SetupRequest:
        """The search that tells whether the graph of a length fits."""
        inputs = (tensor for tensor in graph.tensors if tensor.role == "input")
        longest = max((size for tensor in inputs for size in tensor.shape), default=0)
        if longest < length - 1:  # A factory may shift its tokens by one.
            raise InputError(
                f"No input of this model grew to a length of {length:,}. Seek its largest batch, "
                "or give a factory that takes seq."
            )
        limit_s = self.lean.time_limit_s or check_s(graph)
        return self.lean.model_copy(update={"time_limit_s": limit_s})

    def last_search(self, tried: Tried) -> SetupRequest | None:
        """The search over all set-ups at the length that answers, if it has any to choose from."""
        rows, has_plan = self.lean.step_rows, tried[answering_length(tried)].best
        if has_plan and self._count * rows > 1 and self._is_over(tried):
            return self._asked.model_copy(update={"global_batch": rows})
        return None

    def concluded(self, tried: Tried, search: SetupSearch) -> SetupSearch:
        """The search that answers, with what the lengths have shown."""
        if not self._is_over(tried):
            largest = largest_of("seq", _checks(tried), None)
        else:
            largest = largest_of("seq", _checks(tried), "model" if self._is_models else "asked")
        return search.model_copy(update={"largest": largest})

    def _is_over(self, tried: Tried) -> bool:
        return self._ladder.next_size(_checks(tried), self._first) is None


def answering_length(tried: Tried) -> int:
    """The longest that has a plan, or else the last that was tried."""
    return max((length for length in tried if tried[length].best), default=[*tried][-1])


def is_as_fast(search: SetupSearch, other: SetupSearch) -> bool:
    ours, theirs = ((each.best and each.best.step_time_s) or math.inf for each in (search, other))
    return bool(search.best) and ours <= theirs


def _checks(tried: Tried) -> list[Check]:
    return [
        Check(length, search.nearest, search.is_refused)
        for length, search in tried.items()
        if search.nearest or search.is_refused
    ]


def _leanest(asked: SetupRequest, request: Request, given_rows: int | None) -> SetupRequest:
    """The request in which as many devices as the runtime allows share each row."""
    options, count = asked.options, request.devices.count
    rows = (asked.micro_batch or 1) * options.in_flight
    has_own_axes = options.mesh or options.pins or options.arena or options.in_flight > 1
    changes: dict[str, object] = {}
    if has_own_axes or options.inputs == "local":
        rows *= count
    elif count > 1:
        named, allowed = options.degrees or Degrees(), request.runtime.setups.degrees
        tp, pp = named.tp or 1, named.pp or (count if asked.schedule else 1)
        left = max(1, count // (tp * pp))
        cp = named.cp or (left if "cp" in allowed else 1)
        rows *= max(1, left // cp) * pp
        degrees = named.model_copy(update={"tp": tp, "pp": pp, "cp": cp})
        changes["options"] = options.model_copy(update={"degrees": degrees})
        changes["micro_batch"] = asked.micro_batch or 1
    rows = asked.global_batch or given_rows or rows
    return asked.model_copy(update=changes | {"global_batch": rows})
