"""A profile on several ranks."""

from unittest.mock import patch

import pytest

from meshplan.runtime.profile import device, network
from meshplan.runtime.profile.machine import profile_mesh
from meshplan.schemas.request import NETWORK_KINDS
from tests.runtime.distributed.cluster import mesh_of
from tests.runtime.distributed.test_loop import collectives_in


def profiling():
    """The collectives run, but the clock says 1 ms for a small one and 5 ms for a large one."""

    def clock(run, _, repeats):
        run()
        return 1e-3 if repeats > 1 else 5e-3

    found = []
    with (
        patch.multiple(device, MATMUL_SIDES=(128,), STREAM_BYTES=4000, SWEEPS=1, WINDOW_S=0),
        patch.object(device, "_attention", lambda *_: lambda: 1e9),
        patch.multiple(network, mean_time_s=clock, ROUNDS=1, PAYLOAD_BYTES={"cpu": 8000}),
    ):
        counts = collectives_in(lambda: found.append(profile_mesh(mesh_of(2, 2))))
    kinds = [(own.level.name, own.kind, own.level.bandwidth_bytes_per_s) for own in found[0][1]]
    return {"devices": found[0].devices.model_dump(mode="json"), "kinds": kinds, "counts": counts}


def test_each_collective_is_measured_on_each_axis_and_all_ranks_agree(ranks):
    first, *others = ranks.run(profiling)
    assert others == [first] * 3
    assert first["counts"] == dict.fromkeys(NETWORK_KINDS, 8)
    assert first["kinds"] == [
        [level, kind, pytest.approx(2e6 if kind == "all_reduce" else 1e6)]
        for level in ("hosts", "devices")
        for kind in NETWORK_KINDS
    ]
    levels = [(own["name"], own["size"], own["latency_s"]) for own in first["devices"]["levels"]]
    assert levels == [("hosts", 2, 1e-3), ("devices", 2, 1e-3)]
