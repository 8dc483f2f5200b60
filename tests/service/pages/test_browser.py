"""Chromium against a real service with tokens on, and published ONNX models through REST."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from meshplan import Client, Graph, Plan, export, verify
from meshplan.schemas.studies import FrontierRequest
from meshplan.schemas.units import format_bytes
from meshplan.service.db.tables import PackedGraph
from meshplan.simulator.resolve import resolve_request
from tests.adapters.onnx.models import convnet
from tests.report.plans import HOSTILE_NAMES, named
from tests.schemas.examples import mlp
from tests.schemas.test_saved_files import DEVICES_YAML
from tests.service.canned import canned_plan
from tests.service.running import eventually
from tests.service.worker.test_captures import TINY

PINS = "- {op: down, recompute: never}"
SMALLEST_TEXT_PX = 11
ILLEGIBLE = """(least) => [...document.querySelectorAll("main *")].filter((node) => {
  const box = node.getBoundingClientRect();
  if (!box.width || !node.checkVisibility()) return false;
  const scale = node instanceof SVGTextElement ? node.getScreenCTM().a : 1;
  const isSmall = parseFloat(getComputedStyle(node).fontSize) * scale < least;
  return isSmall || box.left < 0 || box.right > innerWidth;
}).map((node) => node.outerHTML.slice(0, 80))"""


def upload(page, name, content):
    content = content if isinstance(content, bytes) else content.encode()
    page.set_input_files(
        f"[name={name}]", {"name": "f", "mimeType": "text/plain", "buffer": content}
    )


def fill_in(page, graph, **fields):
    page.get_by_label("Upload a graph").check()
    page.locator("#ask summary").click()
    upload(page, "graph", graph.to_bytes())
    for name, text in fields.items():
        page.fill(f"[name={name}]", text)


def ask(page):
    page.get_by_role("button", name="Find the fastest plan").click()


def follow(page, words):
    page.get_by_role("link", name=words).first.click()


def downloaded(page, words):
    with page.expect_download() as download:
        follow(page, words)
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def shown_job(page, site):
    page.wait_for_url(re.compile(r"/ui/jobs/\w+"))
    return site.desk.jobs.get("team", page.url.rpartition("/")[2])


def assert_readable_on_a_phone(page):
    usual = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate(ILLEGIBLE, SMALLEST_TEXT_PX) == []
    page.set_viewport_size(usual)


@pytest.mark.parametrize(
    "page", [{"permissions": ["clipboard-read", "clipboard-write"]}], indirect=True
)
def test_from_upload_to_a_report_that_says_how_to_run_the_plan(page, site):
    name = HOSTILE_NAMES[0]
    assert "fastest way to train a model" in page.inner_text(".hero")
    assert_readable_on_a_phone(page)
    fill_in(page, named(name), devices="4xH100", memory="6.25GiB")
    ask(page)
    expect(page.locator("#state")).to_have_text("Best plan found")
    job = shown_job(page, site)
    assert page.locator("#convergence polyline.best").get_attribute("points")
    assert_readable_on_a_phone(page)
    follow(page, "Open the report")
    assert "fits in 6.25 GiB" in page.inner_text("#verdict")
    assert page.inner_text("h1") == f"{name} on h100:4"
    assert name in page.inner_text("#scopes") and name in page.inner_text("#largest")
    assert_readable_on_a_phone(page)

    plan_file, content = downloaded(page, "Download the plan")
    plan = Plan.from_bytes(content)
    graph_file, content = downloaded(page, "Download its graph")
    verify(Graph.from_bytes(content), plan)
    assert plan_file == f"script-alert-1-script-h100-4-{plan.id[:6]}.plan.json"
    assert graph_file == "script-alert-1-script.graph.json"
    launch = export(plan, plan_file=plan_file)
    assert downloaded(page, launch.file_name) == (launch.file_name, launch.text.encode())
    page.get_by_role("button", name="Copy").last.click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == launch.pastes[-1].text.strip()

    peak = format_bytes(plan.summary.peak_bytes)
    assert all(peak in page.text_content(part) for part in ("#verdict", "#memory .mark", "#peak"))
    assert "arena" not in page.inner_text("#memory")
    assert "hsdp, as on a mesh of one axis it is fsdp" in page.inner_text("#missing")

    report = page.url
    follow(page, "Its job")
    assert shown_job(page, site).id == job.id
    page.get_by_role("button", name="Sign out").click()
    page.goto(report)
    assert page.inner_text("h1") == "Sign in"


@pytest.mark.parametrize(
    "page",
    [{}, pytest.param({"java_script_enabled": False}, marks=pytest.mark.thorough)],
    indirect=True,
)
def test_a_mistake_loses_nothing_and_asking_again_asks_the_same(page, site):
    typed = {"memory": "lots", "options_text": "{seed: 7}", "time_limit_s": "2m", "mesh": "4"}
    fill_in(page, named("refused"), **typed)
    upload(page, "devices_file", DEVICES_YAML)
    upload(page, "pins", PINS.encode("utf-16"))
    ask(page)
    expect(page.get_by_role("alert")).to_contain_text("'lots' is not a size")
    page.fill("[name=memory]", "1.5GiB")
    ask(page)
    first = shown_job(page, site).request
    assert (first.devices.name, first.options.pins[0].op) == ("two workstations", "down")
    assert (first.options.seed, first.time_limit_s, first.mesh) == (7, 120, (4,))
    expect(page.locator("#state")).to_have_text("Does not fit")
    follow(page, "Ask again with")
    ask(page)
    second = shown_job(page, site).request
    assert second.model_copy(update={"memory_budget_bytes": first.memory_budget_bytes}) == first
    expect(page.locator("#state")).to_contain_text("lan found")


@pytest.mark.thorough
def test_a_running_job_keeps_the_focus_and_waits_out_a_restart(page, site):
    fill_in(page, named("watched"), time_limit_s="600")
    cancel = page.get_by_role("button", name="Cancel")
    with site.server.frozen_solver():
        ask(page)
        expect(page.locator("#state")).to_have_text("Solving")
        while not cancel.evaluate("button => button === document.activeElement"):
            page.keyboard.press("Tab")
        before = page.inner_text(".tiles")
        expect(page.locator(".tiles")).not_to_have_text(before, use_inner_text=True)
        expect(cancel).to_be_focused()
        site.stop()
    expect(page.locator("#away")).to_be_visible()
    expect(cancel).to_be_focused()
    site.start()
    expect(page.locator("#away")).to_be_hidden()
    expect(page.locator("#state")).to_have_text("Best plan found")

    page.goto("/ui/plans?find=watched")
    assert page.locator("#compare tbody tr").count() == 1
    page.goto("/")
    fill_in(page, named("unwanted"))
    with site.server.frozen_solver():
        ask(page)
        cancel.focus()
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("Cancelled")


def test_a_request_has_one_row_which_says_if_it_was_cut_short(page, site):
    def store(limit_s, step_time_s, interrupted):
        request = resolve_request("1" * 64, "h100", time_limit_s=limit_s)
        plan = canned_plan(request, step_time_s=step_time_s, interrupted=interrupted)
        site.desk.store.add_plan("team", plan)
        page.goto("/ui/plans?find=halted")
        (row,) = page.locator("#compare tbody tr").all_inner_texts()
        return row

    site.desk.store.add_graph("team", PackedGraph("1" * 64, b"graph", 1, "halted"))
    assert "cut short" in store(60, 3.0, interrupted=True)
    row = store(60, 2.0, interrupted=False)
    assert "2.000 s" in row and "cut short" not in row
    assert store(90, 2.5, interrupted=True) == row


def test_plans_are_grouped_found_sorted_and_compared(page, site):
    asked = [("left", "7GiB"), ("left", "6.25GiB"), ("right", "8GiB")]
    with Client(site.server.url, site.token) as client:
        roomy, tight, _ = (
            client.plan(mlp(name).model_copy(update={"title": f"twin {name}"}), "h100:4", memory)
            for name, memory in asked
        )
    page.goto("/ui/plans")
    page.get_by_label("Model or devices").fill("TWIN h100")
    page.get_by_label("Order").select_option("least memory")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#compare h2")).to_have_text(["twin left 2 plans", "twin right 1 plan"])
    ticks = page.get_by_role("checkbox")
    assert ticks.first.get_attribute("value") == tight.id
    assert page.locator("#compare time").count() == 3
    assert_readable_on_a_phone(page)
    expect(page.get_by_role("button", name="Compare")).to_be_disabled()
    ticks.nth(0).check()
    ticks.nth(1).check()
    page.get_by_role("button", name="Compare").click()
    gain = tight.summary.step_time_s / roomy.summary.step_time_s - 1
    more = format_bytes(roomy.summary.peak_bytes - tight.summary.peak_bytes)
    assert f"{gain:.1%} more samples a second than A, in {more} more" in page.inner_text(
        "#difference"
    )
    assert_readable_on_a_phone(page)


def test_the_apis_page_works_with_no_other_host(page):
    follow(page, "API")
    route = page.locator("#list_jobs")
    route.locator("summary").click()
    route.get_by_label("limit").fill("1")
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text(re.compile(r'200 OK\s+{\s+"jobs"'))
    assert_readable_on_a_phone(page)


@pytest.mark.thorough
def test_a_frontiers_plans_give_true_figures_and_lead_back(page):
    fill_in(page, named("traced"), devices="h100:4", time_limit_s="5")
    page.get_by_role("button", name="against memory").click()
    name, content = downloaded(page, "CSV")
    points = sum(row.startswith(b"frontier,") for row in content.splitlines())
    assert (name, page.locator("circle.point").count()) == ("traced-h100-4-frontier.csv", points)
    assert_readable_on_a_phone(page)
    frontier = page.url
    page.locator("#checks summary").click()
    for solve in ("Solve 1", "Solve 2"):
        page.goto(page.get_by_role("link", name=solve, include_hidden=True).get_attribute("href"))
        follow(page, "Open the report")
        text = page.inner_text("main")
        assert "fits in the device's" in text and not re.search(r"PiB|\d{10} bytes", text)
        assert "shorter" not in page.inner_text("#verdict")
        follow(page, "Time against memory")
        assert page.url == frontier
    page.goto("/ui/plans?find=traced")
    assert page.locator("#compare").count() == 0


@pytest.mark.thorough
def test_what_else_would_fit_stays_with_its_question(page):
    fill_in(page, named("too large"), devices="h100:2", memory="5GiB")
    ask(page)
    page.get_by_role("button", name="What else would fit").click()
    expect(page.locator("#state")).to_have_text("Done")
    assert page.locator("#checks tbody tr").count() > 2
    assert_readable_on_a_phone(page)
    follow(page, "a batch of")
    follow(page, "What else would fit")
    follow(page, "Jobs")
    assert page.locator("#jobs tr", has_text="too large").count() == 2
    assert_readable_on_a_phone(page)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "runtime"), [("bundled", "torchtitan"), ("config", "accelerate")]
)
def test_a_model_gets_its_answer_and_its_launch_file(page, site, source, runtime):
    if source == "bundled":
        page.get_by_label("llama-3.2-1b").check()
    else:
        page.get_by_label("Paste a config").check()
        page.fill("[name=config]", json.dumps(TINY | {"_name_or_path": "org/tiny"}))
    page.get_by_role("button", name="RTX 4090").click()
    assert page.input_value("[name=devices]") == "RTX 4090"
    page.fill("[name=devices]", "1xH100")
    page.get_by_label("Run it with").select_option(runtime)
    page.locator("#ask summary").click()
    for name, text in {"seq": "2k", "global_batch": "2", "tokens": "1B", "price": "0.4"}.items():
        page.fill(f"[name={name}]", text)
    ask(page)
    expect(page.locator("#state")).to_have_text("It fits")
    assert "1B tokens take" in page.inner_text("#run")
    assert_readable_on_a_phone(page)
    plan_id = page.get_by_role("link", name="full report").get_attribute("href").split("/")[3]
    plan = Plan.from_bytes(site.server.http.get(f"/v1/plans/{plan_id}").content)
    launch = export(plan)
    assert (launch.runtime, downloaded(page, launch.file_name)[1]) == (
        runtime,
        launch.text.encode(),
    )
    follow(page, "Change and ask again")
    assert (page.input_value("[name=seq]"), page.input_value("[name=devices]")) == (
        "2k",
        "1xH100",
    )
    follow(page, "Plans")
    assert page.locator(f"[value='{plan_id}']").count() == 1


@pytest.mark.thorough
def test_a_model_gets_its_longest_sequence(page):
    page.get_by_label("Paste a config").check()
    config = TINY | {"max_position_embeddings": 256}
    for name, text in {
        "config": json.dumps(config),
        "devices": "2xH100",
        "global_batch": "",
    }.items():
        page.fill(f"[name={name}]", text)
    page.get_by_label("or the longest that fits").check()
    ask(page)
    expect(page.locator("#state")).to_have_text("It fits")
    assert "256 tokens, the model's own limit" in page.inner_text("#longest-found")
    assert_readable_on_a_phone(page)
    follow(page, "Change and ask again")
    expect(page.get_by_label("or the longest that fits")).to_be_checked()


def test_the_client_takes_the_turns_of_a_frontier(site):
    asked = FrontierRequest(graph=named("=1+1"), devices="h100:4", solves=2)
    with Client(site.server.url, site.token) as client:
        while not (frontier := client.trace_frontier(asked)).ended:
            client.get_job(frontier.jobs[-1], wait_s=5)
            asked = asked.model_copy(update={"jobs": frontier.jobs})
        leanest = client.get_job(frontier.jobs[1]).summary
    assert frontier.min_memory_bytes == leanest.peak_bytes


def minilm():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()
    except LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached.")


@pytest.mark.parametrize(
    ("model", "dims"),
    [
        (minilm, "batch_size=64,sequence_length=256"),
        (lambda: convnet().SerializeToString(), "batch=4096,side=224"),
    ],
    ids=["minilm", "convnet"],
)
@pytest.mark.thorough
def test_an_onnx_model_is_planned_through_rest_with_a_rule_for_every_op(site, model, dims):
    http = site.server.http
    graph_hash = http.post("/v1/graphs", params={"dim": dims}, content=model()).json()["hash"]
    assert all(op.get("rule") for op in http.get(f"/v1/graphs/{graph_hash}").json()["ops"])
    asked = {"graph": graph_hash, "devices": "h100:2", "time_limit_s": 1}
    address = http.post("/v1/jobs", json=asked).headers["Location"]
    job = eventually(lambda: (now := http.get(f"{address}?wait=5").json())["finished_at"] and now)
    assert (job["state"], job["summary"]["warnings"]) == ("succeeded", [])
    assert "Data parallel across 2 devices" in http.get(f"/v1/plans/{job['plan_id']}/report").text
