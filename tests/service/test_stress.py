"""Short, seeded runs of what `benchmarks/` does at length."""

import asyncio

import pytest

import meshplan
from benchmarks.faults import fault_run
from benchmarks.fuzz import fuzz, parsers, post_damaged, schemathesis
from benchmarks.service import stampede
from tests.schemas.examples import mlp
from tests.service.postgresql import Database


@pytest.mark.parametrize("kind", ["postgresql"])
def test_512_submissions_at_once_cause_one_solve_and_get_one_plan(server):
    graph, solves = mlp("stampede"), "meshplan_job_solving_seconds_count"
    before = server.metric(solves)
    job_ids, plans = asyncio.run(stampede([server], graph, ranks=512))
    assert (len(job_ids), len(plans), server.metric(solves) - before) == (1, 1, 1)
    meshplan.verify(graph, meshplan.Plan.from_bytes(plans.pop()))


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.thorough
def test_no_parser_crashes_on_damaged_input(server):
    known = parsers(server.client.plan(mlp(), "h100:4", "6.25GiB"))
    for name, parser in known.items():
        assert 0 < fuzz(parser, cases=150, seed=0) < 150, name
    assert post_damaged(server, known, bodies=20, seed=0).keys() >= {200, 422}


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.thorough
def test_replies_are_as_the_openapi_document_says(server):
    assert "passed" in schemathesis(server, examples=3, seed=0, phases="fuzzing")


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.thorough
def test_every_job_gets_as_good_a_plan_under_each_fault(database):
    counts = fault_run(Database(database, None), jobs=8, faults=3, hosts=1, seed=0)
    assert counts["optimal"] == 8
