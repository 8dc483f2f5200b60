import json
import re

import pytest

import meshplan
from meshplan.schemas.units import format_seconds
from tests.cli.test_commands import run, warm_solver  # noqa: F401
from tests.schemas.examples import MLP_FILE, mlp


@pytest.fixture
def plan_with(run, tmp_path, warm_solver):  # noqa: F811
    def run_plan(pins, *flags):
        (tmp_path / "pins.json").write_text(json.dumps(pins))
        return run("plan", MLP_FILE, "--pins", "pins.json", *flags)

    return run_plan


def test_pins_reach_the_plan_and_compare_shows_their_cost(plan_with):
    result = plan_with([{"op": "up", "recompute": "always"}], "--compare", "-o", "plan.json")
    pinned, free = meshplan.Plan.load("plan.json"), meshplan.plan(mlp(), "h100")
    assert (result.status, "up" in pinned.choices.recomputed) == (0, True)
    assert free.choices.recomputed == ()
    assert f"Without the pins: {format_seconds(free.summary.step_time_s)}" in result.words
    cost = float(re.search(r"the step takes (\S+)% longer", result.words)[1]) / 100
    assert 1 + cost == pytest.approx(pinned.summary.step_time_s / free.summary.step_time_s, 1e-3)


def test_compare_says_when_the_pins_rule_out_every_plan(plan_with):
    pins = {"format": "meshplan.pins/1", "pins": [{"tensor": "*", "preserve": True}]}
    result = plan_with(pins, "--compare", "--memory", "18GiB", "--json")
    assert (result.status, json.loads(result.out)["status"]) == (3, "infeasible")
    assert "Without the pins there is a plan" in result.err


def test_the_runtimes_flags_reach_the_request(plan_with):
    flags = ["--collectives", "all-reduce,all_gather", "--bucketed", "none", "--alignment", 256]
    flags += ["--no-overlap", "--no-reuse", "--no-deep", "--arena", "--json"]
    options = meshplan.Summary.from_bytes(plan_with([], *flags).out.encode()).request.options
    assert (options.collectives, options.bucketed) == (("all_gather", "all_reduce"), ())
    assert (options.overlap, options.reuse, options.deep) == (False, False, False)
    assert (options.arena, options.alignment) == (True, 256)


def test_a_bad_pin_or_nothing_to_compare_is_bad_input(plan_with, run):  # noqa: F811
    result = plan_with([{"op": "upp", "recompute": "never"}])
    assert (result.status, "matches nothing" in result.err, "'up'" in result.err) == (2, True, True)
    result = run("plan", MLP_FILE, "--compare")
    assert (result.status, "--pins FILE" in result.err) == (2, True)
