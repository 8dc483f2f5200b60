"""Plans that keep results or the optimizer's state on the host, against eager PyTorch."""

import copy
import tracemalloc

import pytest
import torch
from torch import nn

import meshplan
from meshplan.runtime.measure import peak_bytes
from meshplan.runtime.plans.host_memory import host_memory_bytes
from meshplan.schemas.devices import Host
from meshplan.simulator.cost.presets import preset_devices
from meshplan.simulator.transfer import transfer
from tests.runtime.checks import assert_same, observe

pytestmark = pytest.mark.usefixtures("solves", "without_dynamo")
HOST = Host(memory_bytes=2**30, bandwidth_bytes_per_s=4e9)
WITH_HOST = preset_devices("cpu").model_copy(update={"host": HOST})


class Blocks(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(count)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def least_bytes(model, x, **options):
    planned = meshplan.optimize(copy.deepcopy(model), x, devices=WITH_HOST, time_limit=2, **options)
    return planned.plan.summary.peak_bytes


def test_offloaded_results_give_eagers_gradients_within_both_memories():
    torch.manual_seed(0)
    eager, x = Blocks(256, 8), torch.randn(2048, 256)
    budget = least_bytes(eager, x, optimizer="none") // 2
    options = {"devices": WITH_HOST, "memory": budget, "optimizer": "none", "time_limit": 2}
    planned = meshplan.optimize(copy.deepcopy(eager), x, **options)
    summary = planned.plan.summary
    assert len(planned.plan.choices.offloaded) > 4
    for batch in (x, x[:1500]):
        assert_same(observe(planned, (batch,)), observe(eager, (batch,)))

    planned.zero_grad()
    assert peak_bytes(lambda: planned(x).backward(), [x, *planned.parameters()]) <= budget
    planned.zero_grad()
    tracemalloc.start()
    planned(x).backward()
    left_bytes, host_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert host_bytes == pytest.approx(summary.host_bytes, rel=0.1)
    assert left_bytes < 0.05 * host_bytes


@pytest.fixture
def state_on_host():
    torch.manual_seed(0)
    eager, x = Blocks(256, 4), torch.randn(8, 256)
    budget = int(0.7 * least_bytes(eager, x))
    planned = meshplan.optimize(copy.deepcopy(eager), x, devices=WITH_HOST, memory=budget)
    assert planned.plan.summary.host_bytes
    return planned, eager, x


def test_state_on_the_host_trains_as_eager_does_with_closures_hooks_and_a_restart(state_on_host):
    *models, x = state_on_host
    ends = []
    for model in models:
        saved, seen = None, []
        for _ in range(2):
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
            if saved:
                optimizer.load_state_dict(saved)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            optimizer.register_step_post_hook(lambda own, *_: own.zero_grad())
            for _ in range(2):

                def closure(model=model):
                    (loss := model(x)).backward()
                    return loss

                seen.append(optimizer.step(closure).item())
                schedule.step()
            saved = copy.deepcopy(optimizer.state_dict())
        ends.append({"losses": torch.tensor(seen), "state": saved["state"], **model.state_dict()})
    assert_same(*ends)


def test_state_on_the_host_keeps_the_measured_peak(state_on_host):
    planned, _, x = state_on_host
    optimizer = torch.optim.AdamW(planned.parameters())

    def steps():
        for _ in range(2):
            planned(x).backward()
            optimizer.step()
            optimizer.zero_grad()

    measured = peak_bytes(steps, [x, *planned.parameters()])
    assert (
        measured
        <= planned.plan.summary.peak_bytes
        < 3 * sum(p.nbytes for p in planned.parameters())
    )


@pytest.mark.parametrize("share", [0.55, pytest.param(0.8, marks=pytest.mark.thorough)])
def test_foreach_holds_no_temporaries_for_the_parameters_that_it_steps_alone(share):
    torch.manual_seed(0)
    model, x = Blocks(256, 4), torch.randn(8, 256)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    # With all at once it takes the parameters five times, and three without its state.
    budget = int(share * 5 * sum(p.nbytes for p in model.parameters()))
    options = {"devices": WITH_HOST, "memory": budget, "work_limit": 0.05}
    planned = meshplan.optimize(model, x, optimizer=optimizer, **options)

    def steps():
        for _ in range(2):
            planned(x).backward()
            optimizer.step()
            optimizer.zero_grad()

    smaller = meshplan.capture(model, x[:4], optimizer=optimizer)
    assert transfer(planned.plan, smaller).summary.peak_bytes <= budget
    predicted = planned.plan.summary.peak_bytes
    assert 0.9 * predicted < peak_bytes(steps, [x, *planned.parameters()]) <= predicted


def test_an_optimizer_that_may_need_all_parameters_at_once_is_refused(state_on_host):
    planned, _, x = state_on_host
    with pytest.raises(meshplan.InputError, match="LBFGS is not known"):
        torch.optim.LBFGS(planned.parameters()).step(lambda: planned(x))


def test_loaded_state_goes_to_the_host_at_once(state_on_host):
    planned, eager, x = state_on_host
    eager(x).backward()
    (stepped := torch.optim.AdamW(eager.parameters())).step()
    optimizer = torch.optim.AdamW(planned.parameters())
    tracemalloc.start()
    optimizer.load_state_dict(copy.deepcopy(stepped.state_dict()))
    host_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert host_bytes == pytest.approx(planned.plan.summary.host_bytes, rel=0.1)
    assert_same(optimizer.state_dict()["state"], stepped.state_dict()["state"])


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_group_limits_the_hosts_memory(tmp_path, line, file):
    for name, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "4096\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert host_memory_bytes(tmp_path) == 4096
