"""Whatever the loop keeps around a pass, it stays within the budget or says what to declare."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan import InputError, NoPlanError
from meshplan.runtime.measure import peak_bytes
from tests.runtime.checks import assert_same, counted_traces, observe, seed, solved

pytestmark = pytest.mark.usefixtures("solves")
ROWS, LENGTH, WORDS = 8, 48, 24
SETTINGS = {"optimizer": "sgd", "time_limit": 1}


class Tagger(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        seed(0)
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.places = nn.Parameter(torch.randn(LENGTH * 4, width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width)
            )
            for _ in range(4)
        )
        self.register_buffer("level", torch.ones(()))

    def forward(self, ids):
        h = self.embed(ids) + self.places[: ids.shape[1]]
        for block in self.blocks:
            h = h + block(h) * self.level.clone()
        self.level.mul_(0.9)
        logits = self.head(h)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), ids.flatten()), "logits": logits}


def batch(rows=ROWS, length=LENGTH):
    return torch.randint(WORDS, (rows, length))


def one_pass(model):
    model(batch())["loss"].backward()


def preference(model):
    chosen, rejected = model(batch())["loss"], model(batch(length=40))["loss"]
    F.logsigmoid(rejected - chosen).neg().backward()


def accumulation(model):
    for _ in range(3):
        one_pass(model)


def both(model):
    for _ in range(2):
        preference(model)


def late_zeroing(model):
    for _ in range(2):
        loss = model(batch())["loss"]
        model.zero_grad()
        loss.backward()


def two_backwards(model):
    loss = model(batch())["loss"]
    loss.backward(retain_graph=True)
    loss.square().backward()


def through_logits(model):
    output = model(batch())
    (output["loss"] + output["logits"][0, 0].logsumexp(0).square()).backward()


def run(model, loop):
    """The gradients and buffers after two steps, and the higher peak."""
    seed(1)
    peaks = []
    for _ in range(2):
        model.zero_grad()
        peaks.append(peak_bytes(lambda: loop(model), [*model.parameters(), *model.buffers()]))
    return {name: p.grad for name, p in model.named_parameters()} | dict(
        model.named_buffers()
    ), max(peaks)


@pytest.fixture(scope="module")
def budget():
    return int(0.7 * run(Tagger(), one_pass)[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "loop", [preference, accumulation, both, late_zeroing, two_backwards, through_logits]
)
@pytest.mark.sampled(5)
def test_optimize_adapts_to_a_loop_that_was_not_declared(loop, budget, either_way):
    planned = meshplan.optimize(Tagger(), (batch(),), memory=budget, **SETTINGS)
    seen, peak = run(planned, loop)
    assert_same(seen, run(Tagger(), loop)[0], rtol=1e-5, atol=1e-7)
    assert peak <= budget


@pytest.fixture(scope="module")
def graph():
    return meshplan.capture(Tagger(), (batch(),), optimizer="sgd")


@pytest.fixture(scope="module")
def plan_of_one_pass(graph):
    return solved(graph, solved(graph, objective="memory").summary.peak_bytes)


@pytest.mark.parametrize(
    ("loop", "options", "named"),
    [
        (preference, {"in_flight": 2}, "in_flight=2"),
        (accumulation, {"accumulate": 3}, "accumulate="),
        (both, {"in_flight": 2, "accumulate": 2}, "in_flight=2"),
    ],
)
def test_apply_runs_a_declared_loop_and_names_the_option_for_another(
    loop, options, named, graph, plan_of_one_pass, without_dynamo
):
    least = solved(graph, objective="memory", **options).summary.peak_bytes
    seen, peak = run(meshplan.apply(Tagger(), solved(graph, least, **options)), loop)
    assert_same(seen, run(Tagger(), loop)[0])
    assert 0.8 * least < peak <= least
    with pytest.raises(InputError, match=named):
        run(meshplan.apply(Tagger(), plan_of_one_pass), loop)


def test_a_declared_loop_takes_one_solve(budget, solves):
    planned = meshplan.optimize(Tagger(), (batch(),), memory=budget, in_flight=2, **SETTINGS)
    assert run(planned, preference)[1] <= budget
    assert len(solves) == 1


@pytest.mark.parametrize("planner", ["optimize", "apply"])
def test_every_smaller_batch_runs_under_one_plan_and_one_trace(planner, budget, solves):
    eager = Tagger()
    if planner == "optimize":
        planned = meshplan.optimize(Tagger(), (batch(),), memory=budget, **SETTINGS)
    else:
        graph = meshplan.capture(eager, (batch(),), optimizer="sgd")
        planned = meshplan.apply(Tagger(), solved(graph, budget))
        for model in (eager, planned):
            model(batch(3, 5))
    with counted_traces() as traces:
        for length in range(9, LENGTH + 1):
            ids = batch()[: 2 + length % 7, :length]
            seen = observe(planned, (ids,))
            assert_same(seen, observe(eager, (ids,)))
        assert run(planned, lambda model: model(batch(7, 47))["loss"].backward())[1] <= budget
    assert not traces
    assert len(solves) == (planner == "optimize")


def test_a_longer_batch_is_planned_or_says_how_to_plan_for_it(budget, without_dynamo):
    planned = meshplan.optimize(Tagger(), (batch(),), memory=budget, **SETTINGS)
    assert run(planned, lambda model: model(batch(length=60))["loss"].backward())[1] <= budget
    with pytest.raises(NoPlanError, match="Give optimize the largest batch"):
        planned(batch(4 * ROWS, 4 * LENGTH))


def test_a_hook_that_comes_too_late_to_see_its_gradient_is_refused(either_way):
    output = meshplan.optimize(Tagger(), (batch(),))(batch())
    output["logits"].retain_grad()
    with pytest.raises(InputError, match=r"output\.logits.*forward hook"):
        output["loss"].backward()


def test_a_loop_that_goes_around_the_plan_is_told_what_to_wrap():
    inner = Tagger()
    outer = nn.Sequential(inner)
    planned = meshplan.optimize(outer, (batch(),))
    optimizer = torch.optim.SGD(planned.parameters())
    one_pass(planned[0])
    with pytest.raises(InputError, match=r"never run.*meshplan\.optimize"):
        optimizer.step()
    one_pass(copy.deepcopy(planned))
    one_pass(planned)
    optimizer.step()
