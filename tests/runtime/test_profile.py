"""`meshplan profile`, and the ops that capture times. No test asks that anything be fast."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import meshplan
from meshplan.adapters.pytorch import timing
from meshplan.cli.app import app
from meshplan.runtime.profile import device
from tests.runtime.checks import assert_same, observe
from tests.runtime.schedules import forced_plan


def test_the_command_writes_the_rates_that_its_times_imply(tmp_path):
    path = tmp_path / "devices.json"

    def clock(run, *_):
        run()
        return 0.5

    with (
        patch.multiple(device, median_time_s=clock, mean_time_s=clock, STREAM_BYTES=4000),
        patch.dict(device.ATTENTION_SHAPES, cpu=(2, 4, 32, 16)),
    ):
        result = CliRunner().invoke(app, ["profile", "--target", "cpu", "-o", str(path)])
    assert result.exit_code == 0, result.output
    devices = meshplan.Devices.load(path)
    assert (devices.count, devices.launch_s) == (1, 0.5)
    assert devices.flops_per_s["float32"] == 2 * 128**3 / 0.5
    assert devices.memory_bandwidth_bytes_per_s == 3 * 4000 / 0.5
    attention_flops = 7 * 2 * (2 * 4) * (32 * 32 / 2) * 16
    assert devices.attention_efficiency == attention_flops / (2 * 128**3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_an_absent_gpu_is_refused():
    result = CliRunner().invoke(app, ["profile", "--target", "cuda"])
    assert "no CUDA device" in str(result.exception)
    with pytest.raises(meshplan.InputError, match="no CUDA device"):
        meshplan.capture(Layers(), torch.ones(4, 3).long(), target="cuda", time_ops=True)


class Layers(nn.Module):
    def __init__(self, count=2):
        super().__init__()
        self.table = nn.Embedding(5, 8)
        self.body = nn.Sequential(
            *(m for _ in range(count) for m in (nn.Linear(8, 8), nn.Dropout()))
        )

    def forward(self, ids):
        return self.body(self.table(ids // (ids + 1))).sum()


def test_capture_times_like_ops_as_one_and_the_plan_applies():
    ids, counts = torch.ones(4, 3).long(), []
    for model in (Layers(2), Layers(5)):
        state = torch.get_rng_state()
        with patch.object(timing, "mean_time_s", wraps=timing.mean_time_s) as timer:
            graph = meshplan.capture(model, ids, time_ops=True)
        counts.append(timer.call_count)
        assert torch.equal(torch.get_rng_state(), state)
    assert counts[0] == counts[1] > 0
    untimed = {op.kind for op in graph.ops if not (op.time_s or op.view)}
    assert untimed == {"floor_divide", "incoming_gradient", "adamw"}
    assert graph.hash != meshplan.capture(model, ids).hash
    expected = observe(model, (ids,))
    planned = meshplan.apply(model, forced_plan(graph, recompute=True))
    assert_same(observe(planned, (ids,)), expected)
