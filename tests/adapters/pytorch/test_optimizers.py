"""A graph counts the optimizer that is really used, as measured in a real loop."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn, optim

import meshplan
from meshplan.runtime.measure import peak_bytes
from meshplan.schemas.request import Options
from meshplan.simulator.resolve import resolve_request
from meshplan.solver import solve
from tests.runtime.checks import solved

TOKENS = torch.arange(4)


class Net(nn.Module):
    """Its batch is so small that the optimizer's step sets the peak."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(512, 64)
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 192)
        )

    def forward(self, tokens):
        return self.layers(self.table(tokens)).square().mean()


class Adam8bit(optim.Optimizer):
    """Keeps a byte per moment with a scale per block, and master weights outside its state."""

    def __init__(self, params, lr, block=64):
        super().__init__(params, {"lr": lr})
        self.block, self.masters = block, {}

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            if not (state := self.state[p]):
                self.masters[p] = p.double()
                for key in ("first.moment", "second.moment"):
                    scales = torch.zeros(p.numel() // self.block, 1)
                    state[key] = (torch.zeros_like(p, dtype=torch.int8), scales)
            if not p.grad.isfinite().all():
                continue
            moments = []
            for power, (codes, scales) in enumerate(state.values(), 1):
                moment = (codes.view(-1, self.block) * scales).lerp_(
                    p.grad.view(-1, self.block) ** power, 0.1
                )
                scales.copy_(moment.abs().amax(1, keepdim=True) / 127 + 1e-20)
                codes.view(-1, self.block).copy_((moment / scales).round())
                moments.append(moment.view_as(p))
            self.masters[p] -= self.defaults["lr"] * moments[0] / (moments[1].sqrt() + 1e-8)
            p.copy_(self.masters[p])


def muon_and_adamw(parameters):
    parameters = list(parameters)
    return [
        optim.Muon([p for p in parameters[1:] if p.dim() == 2]),
        optim.AdamW([parameters[0], *(p for p in parameters if p.dim() != 2)]),
    ]


def two_groups(parameters):
    parameters = list(parameters)
    groups = [{"params": parameters[:3], "amsgrad": True}, {"params": parameters[3:]}]
    return optim.AdamW(groups, foreach=True)


KINDS = {
    "adamw-fused": partial(optim.AdamW, fused=True),
    "adamw-foreach": partial(optim.AdamW, foreach=True),
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
    "adafactor": optim.Adafactor,
    "muon": muon_and_adamw,
    "loop": optim.AdamW,
    "more work in later steps": optim.RAdam,
    "two groups": two_groups,
    "own": partial(Adam8bit, lr=1e-3),
}


def listed(made):
    return made if isinstance(made, list) else [made]


def captured(model, optimizer, **options):
    return meshplan.capture(model, (TOKENS,), optimizer=optimizer, **options)


def train(model, optimizers):
    model(TOKENS).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def state_bytes(graph):
    return sum(tensor.size_bytes for tensor in graph.tensors if tensor.role == "state")


@pytest.mark.parametrize("kind", KINDS)
def test_the_peak_is_that_of_a_real_loop(kind):
    plan = solved(captured(model := Net(), KINDS[kind](model.parameters())))
    held = []

    def loop():  # A new model, so that nothing but the stored plan knows of the optimizer.
        planned = meshplan.apply(Net(), meshplan.Plan.from_bytes(plan.to_bytes()))
        held.append(optimizers := listed(KINDS[kind](planned.parameters())))
        for _ in range(7):
            train(planned, optimizers)

    gc.collect()
    measured_bytes = peak_bytes(loop, [TOKENS])
    # The scratch of oneDNN's matmuls depends on the processor.
    assert (
        measured_bytes
        <= plan.summary.peak_bytes
        <= measured_bytes * (1.15 if kind == "muon" else 1.01)
    )


@pytest.mark.parametrize("name", [*KINDS][:5])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_name_a_factory_and_an_optimizer_give_one_graph(name, target):
    model = Net()
    forms = (name, KINDS[name], KINDS[name](model.parameters()))
    assert len({captured(model, form, target=target).hash for form in forms}) == 1


def test_on_a_gpu_default_adamw_holds_a_copy_of_the_parameters_and_fused_adamw_does_not():
    model = Net()
    size_bytes = sum(p.nbytes for p in model.parameters())
    named, default, fused = (
        solved(captured(model, form, target="cuda")).summary.peak_bytes
        for form in ("adamw", optim.AdamW, "adamw-fused")
    )
    assert named == pytest.approx(5 * size_bytes, rel=0.01) == default
    assert fused == pytest.approx(4 * size_bytes, rel=0.01)


def test_muon_is_priced_for_its_matmuls():
    model = Net()
    graph = captured(model, optim.Muon)
    model(TOKENS).backward()
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        muon_and_adamw(model.parameters())[0].step()
    assert sum(v.flops for op in graph.ops for v in op.variants) == counter.get_total_flops()


def test_8_bit_adam_keeps_about_two_bytes_per_parameter():
    model = Net()
    elements = sum(p.numel() for p in model.parameters())
    assert 2 * elements < state_bytes(captured(model, "adamw-8bit")) < 2.1 * elements


def test_the_users_optimizer_is_left_untouched():
    model, calls = Net(), []
    optimizer = Adam8bit(model.parameters(), lr=1e-3)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, [optimizer])
    model(TOKENS).backward()
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))

    def seen():
        gradients = [p.grad for p in model.parameters()]
        masters = [*optimizer.masters.values()]
        state = optimizer.state_dict()["state"]
        return [model.state_dict(), gradients, masters, state, torch.get_rng_state()]

    before = copy.deepcopy(seen())
    graph = captured(model, optimizer)
    torch.testing.assert_close(seen(), before, rtol=0, atol=0)
    assert (calls, schedule.last_epoch) == ([], 0)
    assert state_bytes(graph) == state_bytes(captured(model, Adam8bit))


def test_state_follows_the_precision_of_the_capture():
    model = Net()
    train(model, [optimizer := optim.AdamW(model.parameters())])
    halved = captured(model, optimizer, precision="bf16")
    assert state_bytes(halved) == sum(p.nbytes for p in model.parameters())


def test_optimize_counts_the_state_of_what_is_unfrozen_later():
    model = Net()
    model.table.requires_grad_(False)
    optimizer = optim.SGD(model.layers.parameters(), momentum=0.9)
    plan = solved(captured(model, optimizer))
    # A gradient and a momentum take twice the table's size.
    tight, roomy = (
        meshplan.optimize(model, (TOKENS,), optimizer=optimizer, memory=memory, offload=False)
        for share in (1.5, 2.5)
        for memory in [plan.summary.peak_bytes + int(share * model.table.weight.nbytes)]
    )
    model.table.requires_grad_(True)
    roomy(TOKENS)
    with pytest.raises(meshplan.NoPlanError):
        tight(TOKENS)
    with pytest.raises(meshplan.InputError, match=r"what SGD keeps for 'table\.weight'"):
        meshplan.apply(model, plan)(TOKENS)


def test_state_rests_on_the_host_only_if_the_optimizer_can_step_in_turns():
    def host_bytes(optimizer):
        graph = captured(Net(), optimizer, target="cuda")
        request = resolve_request(graph.hash, "h100", None, 5, Options(objective="memory"))
        return solve(graph, request).plan.summary.host_bytes

    assert host_bytes("adamw-fused") > 0 == host_bytes(Adam8bit)


def test_parameters_that_no_optimizer_holds_have_no_state():
    model = Net()
    with pytest.warns(UserWarning, match=r"No optimizer holds 1 .* 'table\.weight'"):
        graph = captured(model, optim.AdamW(model.layers.parameters()))
    assert state_bytes(graph) == 2 * sum(p.nbytes for p in model.layers.parameters())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda model: optim.SGD(Net().parameters()), "holds no parameter of this model"),
        (lambda model: lambda _: optim.SGD(model.parameters()), "does not use the parameters"),
        (lambda model: len, "returns no torch.optim.Optimizer"),
        (lambda model: optim.LBFGS, "could not be stepped on meta tensors"),
        (lambda model: [], "cannot be a list"),
        (lambda model: "adamw-fuse", "Did you mean 'adamw-fused'"),
    ],
)
def test_what_is_no_optimizer_of_this_model_is_refused(wrong, message):
    with pytest.raises(meshplan.InputError, match=message):
        captured(model := Net(), wrong(model))
