"""What a user's loop does with a model goes on working once the model is planned."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan import InputError
from meshplan.runtime.measure import peak_bytes
from tests.adapters.pytorch import zoo
from tests.runtime.checks import assert_same, forced, observe

pytestmark = pytest.mark.filterwarnings("ignore:The model returns no loss")


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 4)
    )


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(6, 8, generator=generator), torch.randint(4, (6,), generator=generator)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return {"left": self.left(hidden), "rest": (self.right(hidden), hidden.argmax(1), "text")}


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_training_with_accumulation_and_clipping_equals_eager(optimizer):
    def train(model):
        torch.manual_seed(1)
        update = optimizer(model.parameters(), lr=0.01)
        for step in range(6):
            x, y = batch(step)
            loss = F.cross_entropy(model(x), y)
            loss /= 2
            loss.backward()
            if step % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                update.step()
                update.zero_grad()
        return model.state_dict()

    assert_same(train(forced(network(), batch()[:1])), train(network()))


@pytest.mark.parametrize("loss_fn", [F.cross_entropy, nn.CrossEntropyLoss(label_smoothing=0.1)])
def test_a_loss_function_takes_its_target_by_position_or_by_name(loss_fn):
    planned = forced(network(), batch(), loss_fn=loss_fn)
    x, y = batch(1)
    expected = observe(network(), (x,), loss=lambda scores: loss_fn(scores, y))
    for model, args, kwargs in [
        (planned, (x, y), {}),
        (copy.deepcopy(planned), (x,), {"target": y}),
    ]:
        seen = observe(model, args, kwargs)
        assert torch.equal(seen["output"], loss_fn(expected["output"], y))
        assert torch.equal(seen["0.weight.grad"], expected["0.weight.grad"])


def test_a_loss_sees_the_present_value_of_a_variable_outside_it():
    def loss_fn(scores):
        return weight * F.cross_entropy(scores, y)

    eager, weight, (x, y) = network().eval(), 1.0, batch()
    planned = forced(eager, (x,), loss_fn=loss_fn)
    for seed, weight in enumerate((1.0, 1.0, 0.25)):  # noqa: B007
        x, y = batch(seed)
        assert torch.equal(planned(x), loss_fn(eager(x)))


def test_a_changed_attribute_takes_effect():
    eager, x = network(), batch()[:1]
    planned = forced(eager, x)
    for eager[3].p in (0.2, 0.7):
        planned[3].p = eager[3].p
        assert_same(observe(planned, x, loss=torch.sum), observe(eager, x, loss=torch.sum))


def test_outputs_keep_their_structure_and_an_unused_head_gets_no_gradient():
    eager, x = TwoHeads(), batch()[:1]
    planned = forced(eager, x)
    rest = planned(*x)["rest"]
    assert (type(rest), rest[2], rest[1].requires_grad) == (tuple, "text", False)

    def loss(output):
        return output["left"].square().sum()

    assert_same(observe(planned, x, loss=loss), observe(eager, x, loss=loss))
    assert planned.right.weight.grad is None


def test_a_hugging_face_model_keeps_its_class_outputs_and_methods():
    eager, kwargs = zoo.build("gpt2")
    planned = forced(eager, (), kwargs, recompute=False)
    output = planned(kwargs["input_ids"], labels=kwargs["labels"])
    assert isinstance(planned, type(eager))
    assert type(output) is type(eager(**kwargs))
    assert output.past_key_values.get_seq_length() == 64
    assert "labels" in inspect.signature(planned.forward).parameters
    prompt = {"inputs": kwargs["input_ids"][:1, :4], "max_new_tokens": 3}
    assert torch.equal(planned.eval().generate(**prompt), eager.eval().generate(**prompt))


def test_a_planned_part_passes_gradients_to_what_came_before():
    def gradients(part):
        torch.manual_seed(2)
        whole = nn.Sequential(nn.Linear(8, 8), part)
        return observe(whole, batch()[:1], loss=lambda output: output.sin().sum())

    planned = forced(network(), (batch()[0].requires_grad_(),))
    assert_same(gradients(planned), gradients(network()))


def test_hooks_and_autograd_grad_see_the_gradients():
    eager, (x, _) = network().eval(), batch()
    planned, seen = forced(eager, (x,)), []
    planned[4].bias.register_hook(seen.append)
    found = torch.autograd.grad(planned(x).sum(), list(planned.parameters()))
    assert_same(
        dict(enumerate(found)),
        dict(enumerate(torch.autograd.grad(eager(x).sum(), list(eager.parameters())))),
    )
    assert torch.equal(seen[0], found[-1])
    assert planned[0].weight.grad is None


def test_evaluation_takes_any_shape():
    eager, x = network().eval(), torch.randn(3, 8)
    planned = forced(network(), batch()[:1]).eval()
    with torch.no_grad():
        assert torch.equal(planned(x), eager(x))
    assert torch.equal(planned(x), eager(x))


def test_an_inference_plan_runs_under_no_grad():
    eager, kwargs = zoo.build("llama")
    del kwargs["labels"]
    planned = forced(eager.eval(), (), kwargs, mode="infer")
    with torch.inference_mode():
        assert torch.equal(planned(**kwargs).logits, eager(**kwargs).logits)
        measured = peak_bytes(lambda: planned(**kwargs), [*planned.parameters()])
    assert 0.98 < measured / planned.plan.summary.peak_bytes <= 1


def test_state_moves_between_plain_and_planned_models():
    plain, planned = network(), forced(network(), batch()[:1])
    planned(batch()[0]).sum().backward()
    file = io.BytesIO()
    torch.save(planned.state_dict(), file)
    file.seek(0)
    plain.load_state_dict(torch.load(file, weights_only=True))
    assert_same(plain.state_dict(), planned.state_dict())
    planned.load_state_dict(network().state_dict(), assign=True)
    x = batch()[:1]
    assert_same(observe(planned, x, loss=torch.sum), observe(network(), x, loss=torch.sum))
    whole = io.BytesIO()
    torch.save(planned, whole)
    assert b"meshplan" not in whole.getvalue()


def test_compile_leaves_the_plan_in_force():
    eager, kwargs = zoo.build("llama")
    planned = forced(eager, (), kwargs, optimizer="none", exact=True)
    compiled = torch.compile(planned, backend="aot_eager")
    seen = {k.removeprefix("_orig_mod."): v for k, v in observe(compiled, (), kwargs).items()}
    assert_same(seen, observe(eager, (), kwargs))
    planned.zero_grad()

    def step():
        output = compiled(**kwargs)
        output.loss.backward()

    assert 0.98 < peak_bytes(step, planned.parameters()) / planned.plan.summary.peak_bytes <= 1


def test_an_input_that_is_a_slice_is_packed():
    eager, x = network(), (torch.randn(6, 20)[:, 3:11],)
    planned = forced(eager, batch()[:1])
    assert_same(observe(planned, x, loss=torch.sum), observe(eager, x, loss=torch.sum))


def test_a_pass_without_backward_is_freed_at_once():
    planned, (x, _) = forced(network(), batch()[:1]), batch()
    planned(x)
    gc.disable()
    try:
        output = planned(x)
        state = weakref.ref(output.grad_fn.state)
        del output
        assert state() is None
    finally:
        gc.enable()


def test_what_a_planned_backward_cannot_do_is_refused():
    planned, (x, _) = forced(network(), batch()[:1]), batch()
    loss = planned(x).sum()
    with pytest.raises(InputError, match="no second derivative"):
        torch.autograd.grad(loss, planned[0].weight, create_graph=True)
    loss.backward()
    with pytest.raises(InputError, match="cannot run twice"):
        loss.backward()
    loss = planned(x).sum()
    x.zero_()
    with pytest.raises(InputError, match="'input' was changed in place"):
        loss.backward()


def test_a_planned_model_can_be_captured_again():
    planned, x = forced(network(), batch()[:1]), batch()[:1]
    assert meshplan.capture(planned, x).hash == planned.plan.summary.graph_hash
