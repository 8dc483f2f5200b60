"""What the model's Python reads, writes and draws is as in eager, in every step, at any budget."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import meshplan
from meshplan import InputError
from meshplan.runtime.measure import peak_bytes
from tests.runtime.checks import assert_same, counted_traces, observe, seed, solved
from tests.runtime.programs import PROGRAMS, ROWS, WIDTH, Deep

pytestmark = [
    pytest.mark.usefixtures("solves"),
    pytest.mark.filterwarnings("ignore:No rule covers", "ignore:flex_attention called"),
]
LOOP_BYTES = 4 * ROWS * WIDTH * 4
"""For the loop's own loss on a layer's whole output, and its backward."""


def built(name):
    seed(0)
    return Deep(PROGRAMS[name]())


def train(model, steps=4):
    """All that the loop can see, and the highest peak."""
    seen, peaks = {}, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    seed(1)
    for step in range(steps):
        model.part.before(step)
        x = torch.randn(ROWS, WIDTH)

        def run():
            seen[f"loss {step}"] = loss = model(x) + model.part.extra_loss()  # noqa: B023
            loss.backward()

        peaks.append(peak_bytes(run, [x, *model.parameters(), *model.buffers()]))
        now = {name: p.grad for name, p in model.named_parameters()} | model.part.seen()
        now |= {f"state {name}": own.clone() for name, own in model.state_dict().items()}
        seen |= {f"{name} {step}": own for name, own in now.items()}
        optimizer.step()
        optimizer.zero_grad()
    return seen | {"draws": [torch.rand(1).item(), random.random(), np.random.rand()]}, max(peaks)


def least_plan(model):
    graph = meshplan.capture(model, (torch.zeros(ROWS, WIDTH),), optimizer="sgd")
    return solved(graph, objective="memory")


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(12)
def test_optimize_at_the_least_budget(name):
    expected, _ = train(built(name))
    model, x = built(name), torch.zeros(ROWS, WIDTH)
    budget = least_plan(model).summary.peak_bytes
    planned = meshplan.optimize(model, (x,), memory=budget, optimizer="sgd", time_limit=1)
    assert planned.plan.choices.recomputed
    seen, peak = train(planned)
    assert_same(seen, expected, rtol=1e-5, atol=1e-8)
    assert peak <= budget + LOOP_BYTES * (name == "TappedByHook")


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(2)
def test_apply_with_the_python_run_in_every_step(name):
    expected, _ = train(built(name))
    model = built(name)
    with torch.compiler.set_stance("force_eager"):
        seen, _ = train(meshplan.apply(model, least_plan(model)))
    assert_same(seen, expected, rtol=1e-5, atol=1e-8)


def test_a_counter_and_a_numpy_draw_train_at_half_of_eagers_peak():
    def build():
        seed(0)
        parts = [PROGRAMS[name]() for name in ("Counter", "NumpyNoise") * 4]
        model = Deep(nn.Sequential(*parts))
        model.part.before, model.part.extra_loss = parts[0].before, parts[0].extra_loss
        model.part.seen = parts[0].seen
        return model

    expected, eager_peak = train(build())
    x, budget = torch.zeros(ROWS, WIDTH), eager_peak // 2
    seen, peak = train(
        meshplan.optimize(build(), (x,), memory=budget, optimizer="sgd", time_limit=1)
    )
    assert_same(seen, expected)
    assert peak <= budget


@pytest.mark.parametrize("name", ["AnnealedSetting", "Counter"])
def test_a_number_that_changes_in_every_step_is_soon_traced_no_more(name):
    planned = meshplan.optimize(built(name), (torch.zeros(ROWS, WIDTH),))
    train(planned, 5)
    with counted_traces() as traces:
        for step in range(5, 12):
            planned.part.before(step)
            planned(torch.randn(ROWS, WIDTH)).backward()
            planned.zero_grad()
    assert not traces


def test_planning_leaves_the_model_the_generators_and_pytorch_as_they_were():
    def state():
        draws = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        checks = (
            torch.distributions.Distribution._validate_args,
            checkpoint._checkpoint_hook.__enter__,
        )
        parts = model.part
        return (
            draws,
            checks,
            parts[0].calls,
            parts[1].log[:],
            parts[2].taps[:],
            parts[3].generator.bit_generator.state,
        )

    names = ("Counter", "LogOfValues", "TappedByHook", "NumpyNoise", "Checkpointed")
    model = Deep(nn.Sequential(*(PROGRAMS[name]() for name in names)))
    before = state()
    meshplan.optimize(model, (torch.zeros(ROWS, WIDTH),))
    assert state() == before


def test_a_loss_reads_the_present_state_of_its_object():
    class Weighted:
        def __init__(self):
            self.weights, self.scale = {"square": 1.0}, torch.ones((), requires_grad=True)

        def __call__(self, output):
            return output.square() * self.weights["square"] * self.scale

    loss, x = Weighted(), torch.randn(ROWS, WIDTH)
    eager = built("ChosenByName")
    planned = meshplan.optimize(eager, (x,), loss_fn=loss)
    for loss.weights["square"] in (1.0, 0.5, 0.25):
        found = [torch.autograd.grad(own, loss.scale) for own in (planned(x), loss(eager(x)))]
        assert found[0] == found[1]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, x):
        return self.function(self, self.layer(x)).sum()


def test_the_ctc_loss_follows_the_lengths_of_each_batch():
    class Speech(Calling):
        def forward(self, x, labels, lengths):
            chances = self.layer(x).log_softmax(2)
            return nn.functional.ctc_loss(chances, labels, torch.full((3,), 9), lengths)

    model, x, labels = Speech(None), torch.randn(9, 3, WIDTH), torch.randint(1, WIDTH, (3, 4))
    planned = meshplan.optimize(copy.deepcopy(model), (x, labels, torch.tensor([4, 4, 4])))
    for lengths in ([4, 1, 2], [2, 2, 1]):
        batch = (x, labels, torch.tensor(lengths))
        assert_same(observe(planned, batch), observe(model, batch))


def test_a_tensor_outside_the_model_gets_its_gradient(either_way):
    scale, x = torch.ones(WIDTH, requires_grad=True), torch.randn(4, WIDTH)
    model = Calling(lambda self, h: h * scale)
    meshplan.optimize(model, (x,))(x).backward()
    assert torch.equal(scale.grad, torch.autograd.grad(model(x), scale)[0])


def test_forward_writes_to_an_input_and_a_total_that_have_gradients(either_way):
    class Inner(Calling):
        def forward(self, h):
            loss = self.layer(h.mul_(2)).square().mean()
            self.total += loss
            return loss

    def run(model, before):
        model.total, seen = torch.zeros(()), {}
        for step in range(3):
            h = before * x
            (model(h) + h.sum()).backward()
            seen |= {f"{step}": (model.total.clone(), before.grad.clone(), h)}
        return seen

    model, x = Inner(None), torch.randn(4, WIDTH)
    model.total = torch.zeros(())
    planned = meshplan.optimize(copy.deepcopy(model), (x.clone(),))
    torch.testing.assert_close(
        *(run(m, torch.ones(1, requires_grad=True)) for m in (planned, model))
    )


def test_a_penalty_summed_over_two_passes_trains_through_both(either_way):
    def penalise(self, h):
        self.total = self.total * 0.5 + h.square().mean()
        return h

    def gradient(model):
        model.total = torch.zeros(())
        (model(x) + model(x.sin()) + model.total).backward()
        return model.layer.weight.grad

    model, x = Calling(penalise), torch.randn(4, WIDTH)
    model.total = torch.zeros(())
    planned = meshplan.optimize(copy.deepcopy(model), (x,))
    torch.testing.assert_close(gradient(planned), gradient(model))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return (weight * 8).round() / 8

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 0.2)


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_function_bound_at_import_is_given_a_parameter_with_a_hook(either_way, precision):
    rounded, x, hooked = Rounded.apply, torch.randn(4, WIDTH), []
    model = Calling(lambda self, h: h @ rounded(self.layer.weight))
    model.layer.weight.register_hook(lambda gradient: hooked.append(gradient.sum().item()))
    planned = meshplan.optimize(model, (x,), precision=precision)
    found, expected = (torch.autograd.grad(m(x), model.layer.weight) for m in (planned, model))
    torch.testing.assert_close(found, expected)
    assert hooked == [pytest.approx(expected[0].sum().item())] * 2


def test_print_shows_the_values(capsys):
    model, x = Calling(lambda self, h: print(h.detach()[0, :3]) or h), torch.randn(4, WIDTH)
    planned = meshplan.optimize(model, (x,))
    capsys.readouterr()
    planned(x), model(x)
    first, second = capsys.readouterr().out.splitlines()
    assert first == second


def test_the_models_own_exception_reaches_the_loop_and_leaves_real_tensors(either_way):
    def check(self, h):
        self.last = h.detach() * 2
        assert h.isfinite().all(), "overflow"
        return h

    model, x = Calling(check), torch.randn(4, WIDTH)
    planned = meshplan.optimize(model, (x,))
    with pytest.raises(AssertionError, match="overflow"):
        planned(x / 0)
    assert not np.isfinite(model.last.numpy()).all()
    assert_same(observe(planned, (x,)), observe(model, (x,)))


def test_forward_changes_the_callers_own_containers_and_slices(either_way):
    class Writer(Calling):
        def forward(self, x, state, notes):
            notes["mean"] = notes.pop("scale") * self.layer(x).mean()
            state.add_(x)
            return notes["mean"].square()

    model, x, whole = Writer(None), torch.randn(4, WIDTH), torch.zeros(4, 2, WIDTH)
    planned = meshplan.optimize(model, (x, whole[:, 1], {"scale": 2}))
    notes = {"scale": 2}
    loss = planned(x, whole[:, 1], notes)
    assert notes.keys() == {"mean"}
    assert notes["mean"].square() == loss
    assert torch.equal(whole, torch.stack([x * 0, x], 1))


@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (lambda self, h: h[h > 0], "torch.where"),
        (lambda self, h: h.repeat_interleave(h[:, 0].long().abs(), 0), "output_size="),
        (lambda self, h: h * h.detach().unique().sum(), "Sort"),
        (lambda self, h: h.sum().backward() or h, "in the loop"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_its_line_and_a_cure(function, cure):
    with pytest.raises(InputError, match=cure) as refusal:
        meshplan.optimize(Calling(function), (torch.randn(4, WIDTH),))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(refusal.value)


def test_a_write_that_another_tensor_would_not_show_is_refused():
    model = Calling(lambda self, h: h * self.whole.add_(1)[0] + self.second)
    model.whole = torch.zeros(2, WIDTH)
    model.second = model.whole[1]
    x = torch.randn(4, WIDTH)
    with pytest.raises(InputError, match="shares memory"):
        meshplan.optimize(model, (x,))(x)
