import gzip
import json

from meshplan.schemas.plan import Plan
from tests.cli.test_commands import run  # noqa: F401
from tests.report.plans import by_recipe, named
from tests.schemas.examples import MLP_FILE


def test_a_saved_plan_becomes_a_page_and_a_trace(run, tmp_path):  # noqa: F811
    graph, plan = by_recipe("fsdp/half", 4)
    graph.save("graph.json")
    plan.save("plan.json.gz")
    assert run("report", "plan.json.gz", "-o", "page.html", "--title", "Blocks").status == 0
    assert "<h1>Blocks on 4 devices</h1>" in (tmp_path / "page.html").read_text()
    assert run("timeline", "graph.json", "plan.json.gz", "-o", "trace.json.gz").status == 0
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert {op.name for op in graph.ops if not op.view} <= {event["name"] for event in events}

    assert "the plan is for graph" in run("timeline", MLP_FILE, "plan.json.gz", "-o", "t").err
    assert "'meshplan.plan/1' is needed" in run("report", "graph.json", "-o", "page.html").err
    assert run("report", "plan.json.gz", "-o", "plan.json.gz").status == 2
    assert Plan.load("plan.json.gz").id == plan.id


def test_the_command_prints_the_plan_in_words_and_names_as_text(run):  # noqa: F811
    name = "[red]x"
    named(name).save("graph.json")
    result = run("plan", "graph.json", "--devices", "h100:4", "--recipe", "fsdp")
    assert "FSDP across 4 devices; no activations recomputed." in result.words
    assert f"{name} on h100:4" in result.words
