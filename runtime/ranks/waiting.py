"""A barrier on the process groups' stores, where no collective's timeout can end a long wait."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

HEARTBEAT_S, SILENCE_S = 1.0, 60.0
FIRST_POLL_S, LONGEST_POLL_S = 0.001, 0.1
_ARRIVALS, _HEARTBEATS = "meshplan/arrivals", "meshplan/heartbeats"


@contextmanager
def waiting_room(groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """No rank leaves the block, even by an error, before all have ended it.

    `groups` has this rank's group along each axis of the mesh. A rank sends heartbeats to those in
    which it is still awaited. If they stop, it has died, and the others go on to their next
    collective, which reports that.
    """
    awaited_in, has_left = list(groups), threading.Event()

    def beat() -> None:
        while not has_left.wait(HEARTBEAT_S):
            for group in list(awaited_in):
                group.get_group_store().add(_HEARTBEATS, 1)

    threading.Thread(target=beat, name="meshplan-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        try:
            while awaited_in:
                _meet(awaited_in.pop())
        finally:
            has_left.set()


def _meet(group: dist.ProcessGroup) -> None:
    store, size = group.get_group_store(), group.size()
    # The count is never reset: each meeting takes it to the next multiple of the group's size.
    complete = -(-store.add(_ARRIVALS, 1) // size) * size
    heartbeats, heard_s, poll_s = 0, time.monotonic(), FIRST_POLL_S
    while store.add(_ARRIVALS, 0) < complete and time.monotonic() - heard_s < SILENCE_S:
        time.sleep(poll_s)
        poll_s = min(2 * poll_s, LONGEST_POLL_S)
        if (count := store.add(_HEARTBEATS, 0)) != heartbeats:
            heartbeats, heard_s = count, time.monotonic()
