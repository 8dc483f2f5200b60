"""A profile, a trial and a quantised model on several ranks."""

import json
from unittest.mock import patch

import pytest
import torch

import meshplan
from meshplan.adapters.pytorch import capture_source
from meshplan.runtime.profile import device, network, trial
from meshplan.runtime.profile.correction import corrected
from meshplan.runtime.profile.machine import profile_mesh
from meshplan.schemas.request import NETWORK_KINDS
from tests.runtime.distributed.cluster import mesh_of, pair
from tests.runtime.distributed.test_loop import collectives_in
from tests.runtime.plans.test_trial import STEP_S, clock, llama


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


def trying(source, path):
    plan, made = meshplan.Plan.load(path), []
    fill = trial.fill

    def watched(model, *given):
        made.append(all(parameter.is_meta for parameter in model.parameters()))
        fill(model, *given)

    with patch.multiple(trial, mean_time_s=clock, fill=watched):
        measured = trial.trial_on(mesh_of(*plan.request.mesh), source, plan, 1, lambda _: None)
    return made, measured.peak_bytes, json.loads(corrected(plan, measured).to_bytes())


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("choices", "flags"),
    [
        ({"degrees": "tp=1,pp=1", "recipe": "fsdp/block"}, {"lora": 4, "quantize": "nf4"}),
        ({"degrees": "tp=1,pp=2"}, {}),
    ],
)
def test_a_searched_plan_runs_from_the_meta_device_and_is_then_predicted_as_measured(
    ranks, saved, tmp_path, choices, flags
):
    source = llama(tmp_path, num_hidden_layers=2)
    graph = capture_source(source, batch=4, seq=128, target="cpu", precision="fp32", **flags)

    def best(devices):
        sizes = {"global_batch": 16, "micro_batch": 2, "max_solves": 1, "time_limit": 2}
        return meshplan.search(graph, devices, **sizes, **choices).plan

    plan = best("cpu:4")
    first, *others = ranks.run(trying, source, saved(plan))
    were_meta, peak_bytes, devices = first
    assert others == [first] * 3 and were_meta == [True]
    assert peak_bytes == pytest.approx(plan.summary.peak_bytes, rel=0.15)
    again = best(meshplan.Devices.parse(devices)).summary
    assert again.step_time_s == pytest.approx(STEP_S, rel=0.02)


def tuning(folder, bits):
    from tests.runtime.tuned import batch, eight_bits, four_bits, tuned

    storage = eight_bits if bits == 8 else lambda: four_bits(torch.float32)
    eager, model = (tuned(folder, storage(), torch.float32) for _ in range(2))
    planned = meshplan.optimize(model, kwargs=batch(), mesh=pair(), recipe="fsdp/block")
    for each in (eager, planned):
        each(**batch()).loss.backward()
    for expected, own in zip(eager.parameters(), planned.parameters(), strict=True):
        if own.requires_grad:
            torch.testing.assert_close(own.grad.full_tensor(), expected.grad, rtol=1e-3, atol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(planned(**batch()).loss, eager(**batch()).loss)
    packed = [own for own in planned.parameters() if not own.is_floating_point()]
    return sum(own.to_local().numel() for own in packed) / sum(own.numel() for own in packed)


@pytest.mark.thorough
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_are_sharded_and_their_adapters_train(ranks, tmp_path, bits):
    from tests.runtime.tuned import saved

    assert ranks.run(tuning, str(saved(tmp_path, num_hidden_layers=1)), bits) == [0.5] * 4
