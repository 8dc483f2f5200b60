"""Output heads and their losses in chunks, against eager PyTorch."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import meshplan
from meshplan.runtime.measure import peak_bytes
from meshplan.solver.studies.rebatch import rebatch
from tests.adapters.pytorch import zoo
from tests.runtime.checks import (
    assert_same,
    counted_traces,
    forced,
    measured_peak_bytes,
    observe,
    solved,
)
from tests.runtime.schedules import forced_plan

CLASSES, WIDTH = 301, 16
CLOSE = {"rtol": 1e-4, "atol": 2e-6}


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def capped(logits):
    return torch.tanh(logits / 0.5) * 0.5


class Language(nn.Module):
    def __init__(self, loss=plain, finish=None, *, bias=False, head="own", classes=CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mix = nn.Embedding(classes, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, classes, bias=bias).requires_grad_(head != "frozen")
        self.offset = nn.Parameter(torch.randn(1, classes))
        self.loss, self.finish = loss, finish
        if head == "tied":
            self.head.weight = self.table.weight

    def forward(self, ids, labels=None):
        hidden = self.mix(self.table(ids)).tanh()
        logits = self.finish(self, hidden) if self.finish else self.head(hidden)
        if labels is None:
            return logits
        return {"loss": self.loss(logits, labels), "logits": logits}


def batch(rows=3, length=7, classes=CLASSES):
    ids, labels = torch.randint(classes, (2, rows, length), generator=torch.manual_seed(rows))
    labels[0, :4] = -100
    return {"ids": ids, "labels": labels}


def pieces_in(plan):
    steps = (step for phase in plan.phases for step in phase.steps)
    return [step.pieces for step in steps if getattr(step, "pieces", None)]


def scaled(output):
    return 3 * output["loss"]


class HalvedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


def hooked(model, hidden):
    logits = model.head(hidden)
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return logits


def cooled_unseen(model, hidden):
    logits = model.head(hidden)
    with torch.no_grad():
        logits /= 2
    return logits


MATCHED = {
    "plain": {},
    "bias": {"bias": True},
    "tied": {"head": "tied"},
    "frozen": {"head": "frozen", "bias": True},
    "only the head": {"finish": lambda m, h: m.head(h.detach())},
    "added bias": {"finish": lambda m, h: m.head(h) + m.offset},
    "capped": {"finish": lambda m, h: capped(m.head(h)), "bias": True},
    "scaled in place": {"finish": lambda m, h: m.head(h).mul_(0.3)},
    "weight by width": {"finish": lambda m, h: h @ m.head.weight.T.contiguous()},
    "einsum": {"finish": lambda m, h: torch.einsum("bth,vh->btv", h, m.head.weight)},
    "frozen on a slice": {
        "finish": lambda m, h: m.head(h[:, 1:]),
        "loss": lambda x, y: plain(x, y[:, 1:]),
        "head": "frozen",
        "bias": True,
    },
    "sum over a count": {"loss": lambda x, y: plain(x, y, reduction="sum") / (y > 9).sum()},
    "another ignored": {"loss": lambda x, y: plain(x, y.clamp(min=0), ignore_index=0)},
    "sliced": {"loss": lambda x, y: plain(x[..., :-1, :].contiguous(), y[:, 1:])},
    "strided": {"loss": lambda x, y: plain(x[1:, ::2], y[1:, ::2])},
    "classes second": {"loss": lambda x, y: F.cross_entropy(x.transpose(1, 2), y)},
    "time first": {"loss": lambda x, y: plain(x.transpose(0, 1)[2:], y.T[2:])},
    "upcast": {"loss": lambda x, y: plain(x.double() / 2, y)},
    "spelled out": {"loss": lambda x, y: F.nll_loss(x.log_softmax(-1).flatten(0, 1), y.flatten())},
    "no label": {"loss": lambda x, y: plain(x, torch.full_like(y, -100))},
}
LEFT_ALONE = {
    "smoothed": {"loss": lambda x, y: plain(x, y, label_smoothing=0.1)},
    "weighted": {"loss": lambda x, y: plain(x, y, weight=torch.linspace(1, 2, CLASSES))},
    "per row": {"loss": lambda x, y: plain(x, y, reduction="none").square().mean()},
    "z-loss": {"loss": lambda x, y: plain(x, y) + x.logsumexp(-1).mean()},
    "two losses": {"loss": lambda x, y: plain(x, y) + plain(x, y.flip(1))},
    "fewer classes": {"loss": lambda x, y: plain(x[..., :300], y.clamp(max=299))},
    "no softmax": {"loss": lambda x, y: F.nll_loss(x.flatten(0, 1), y.flatten())},
    "softmax of rows": {"loss": lambda x, y: F.nll_loss(x.log_softmax(1).transpose(1, 2), y)},
    "learnt scale": {"finish": lambda m, h: m.head(h) * m.offset[0, 0]},
    "own backward": {"finish": lambda m, h: HalvedGradient.apply(m.head(h))},
    "hook": {"finish": hooked},
    "unseen by autograd": {"finish": cooled_unseen},
}


@pytest.mark.parametrize("name", MATCHED)
@pytest.mark.sampled(2)
def test_a_head_in_chunks_gives_eagers_results(name, without_dynamo):
    eager = Language(**MATCHED[name])
    planned = forced(eager, (), batch(), recompute=name == "bias")
    assert pieces_in(planned.plan)
    for own in (batch(), batch(2, 5)):
        seen, expected = (observe(model, (), own, scaled) for model in (planned, eager))
        assert_same(seen, expected, equal_nan=name == "no label", **CLOSE)


@pytest.mark.parametrize("name", [*LEFT_ALONE, "exact"])
def test_any_other_head_keeps_eagers_bits(name, without_dynamo):
    eager = Language(**LEFT_ALONE.get(name, {}))
    planned = forced(eager, (), batch(), recompute=False, exact=name == "exact")
    assert not pieces_in(planned.plan)
    assert_same(observe(planned, (), batch()), observe(eager, (), batch()))


def hub_model(name):
    if name in zoo.BUILDERS:
        return zoo.build(name).model
    torch.manual_seed(0)
    sizes = zoo.DECODER | {"num_hidden_layers": 1, "head_dim": 16}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes)).train()


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "gemma2", "granite"])
def test_unmodified_hugging_face_models_get_it(name, without_dynamo):
    eager, own = hub_model(name), zoo.tokens(2, 12)
    own |= {"num_items_in_batch": torch.tensor(50)} if name == "granite" else {}
    planned = forced(eager, (), own, recompute=False)
    assert pieces_in(planned.plan)
    assert_same(observe(planned, (), own), observe(eager, (), own), rtol=1e-4, atol=1e-5)


def test_one_trace_serves_smaller_batches_of_a_loss_function(solves):
    def loss_fn(logits, targets):
        return plain(capped(logits)[:, :-1], targets[:, 1:])

    eager = Language(bias=True)
    planned = meshplan.optimize(copy.deepcopy(eager), (*batch(4, 9).values(),), loss_fn=loss_fn)
    assert pieces_in(planned.plan)
    with counted_traces() as traces:
        for ids, labels in (batch(4, 9).values(), batch(3, 5).values()):
            expected = observe(with_loss(eager, loss_fn), (ids, labels))
            assert_same(observe(planned, (ids, labels)), expected, **CLOSE)
    assert not traces and len(solves) == 1


def with_loss(model, loss_fn):
    whole = copy.deepcopy(model)
    whole.forward = lambda ids, labels: loss_fn(Language.forward(whole, ids), labels)
    return whole


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 2**12)])
def test_under_autocast_many_chunks_are_as_accurate_as_eager(dtype, scale, without_dynamo):
    eager, own = Language(bias=True), batch(8, 64)
    own["labels"][1:] = 5  # so that the sums of one class are large

    def gradients(model, is_cast=True):
        model.zero_grad()
        with torch.autocast("cpu", dtype, enabled=is_cast):
            loss = model(**own)["loss"]
        (scale * loss).backward()
        return [p.grad for p in model.parameters() if p.grad is not None]

    with torch.autocast("cpu", dtype):
        planned = forced(eager, (), own, recompute=False)
    assert pieces_in(planned.plan)
    found = gradients(planned), gradients(eager), gradients(eager, is_cast=False)
    for ours, theirs, true in zip(*found, strict=True):
        assert (ours - true).norm() <= 2 * (theirs - true).norm()


def test_a_label_that_is_no_class_is_refused(without_dynamo):
    own = batch()
    planned = forced(Language(), (), own)
    own["labels"][2, 2] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        planned(**own)


@pytest.mark.parametrize("head", ["own", "frozen"])
def test_logits_are_right_when_read_after_later_steps(head, either_way):
    eager = Language(finish=lambda m, h: capped(m.head(h)), bias=True, head=head)
    seen = []
    for model in (forced(eager, (), batch()), eager):
        outputs = []
        for own in (batch(), batch(2, 5)):
            outputs.append(model(**own))
            outputs[-1]["loss"].backward()
            for parameter in (p for p in model.parameters() if p.grad is not None):
                parameter.data -= parameter.grad
            model.zero_grad()
        seen.append([output["logits"] for output in outputs])
    torch.testing.assert_close(*seen, **CLOSE)


def test_unread_logits_refuse_to_follow_a_frozen_head_that_has_changed(without_dynamo):
    planned = forced(Language(head="frozen"), (), batch())
    logits = planned(**batch())["logits"]
    planned.head.weight.zero_()
    with pytest.raises(meshplan.InputError, match=r"frozen 'head\.weight' has changed"):
        logits.sum()


def reloaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(logits):
    with torch.inference_mode():
        return logits[0].softmax(-1) + logits.detach().float()


def written_after_a_cast(logits):
    cast, alias = logits.double(), logits.detach()
    alias[0].zero_()
    alias /= 2
    return torch.stack([cast, logits])


def test_logits_serve_as_any_tensor(without_dynamo):
    eager = Language()
    planned = forced(eager, (), batch())
    for read in (
        lambda x: x.argmax(-1),
        lambda x: x.tolist(),
        lambda x: x.detach().numpy(),
        lambda x: x.detach().cpu().bfloat16().float().view(-1)[5].item(),
        lambda x: torch.from_dlpack(x.detach()),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: len(repr(x.detach())),
        reloaded,
        in_inference_mode,
        written_after_a_cast,
    ):
        torch.testing.assert_close(*(read(m(**batch())["logits"]) for m in (planned, eager)))


def test_backward_may_also_start_at_the_logits(either_way):
    def with_z_loss(output):
        return output["loss"] + output["logits"].logsumexp(-1).square().mean()

    eager = Language(head="tied")
    planned = forced(eager, (), batch())
    for _ in range(2):
        seen, expected = (observe(m, (), batch(), with_z_loss) for m in (planned, eager))
        assert_same(seen, expected, **CLOSE)


def test_logits_returned_in_a_tuple_with_the_loss_are_not_made(either_way):
    class Pair(Language):
        def forward(self, ids, labels):
            output = super().forward(ids, labels)
            return output["logits"], output["loss"]

    eager = Pair()
    planned = forced(eager, (), batch())
    for loss, is_chunked in ((lambda pair: pair[1], True), (lambda p: p[0].std() + p[1], False)):
        assert_same(*(observe(m, (), batch(), loss) for m in (planned, eager)), **CLOSE)
        assert not is_chunked or pieces_in(planned.plan)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_the_solver_takes_more_chunks_for_less_memory_and_keeps_to_it(precision, without_dynamo):
    model = Language(finish=lambda m, h: capped(m.head(h)), bias=True, classes=1000)
    own = batch(8, 128, 1000)
    graph = meshplan.capture(model, (), own, precision=precision)
    logits_bytes = 8 * 128 * 1000 * 4
    plans = [solved(graph, budget) for budget in (None, int(0.6 * logits_bytes))]
    assert pieces_in(plans[0]) < pieces_in(plans[1])
    for plan in plans:
        measured = measured_peak_bytes(meshplan.apply(model, plan), own)
        assert measured <= plan.summary.peak_bytes
        # What a CPU's matmuls of halves take depends on its instructions.
        assert precision or measured > 0.95 * plan.summary.peak_bytes
    assert all("in chunks" in recipe.settings for recipe in plans[0].summary.baselines)
    planned = meshplan.apply(model, plans[1])
    assert peak_bytes(lambda: planned(**own)["logits"].detach().double()) < 0.6 * logits_bytes


def test_another_batch_rescales_the_chunks():
    small, large = (meshplan.capture(Language(), (), batch(rows, 64)) for rows in (3, 12))
    found, expected = (forced_plan(g, recompute=False).summary for g in (rebatch(small, 12), large))
    assert found.step_time_s == pytest.approx(expected.step_time_s, rel=0.05)
    assert expected.peak_bytes <= found.peak_bytes < 1.05 * expected.peak_bytes
