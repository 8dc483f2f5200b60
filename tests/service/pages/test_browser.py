"""Chromium against a real service with tokens on, and published ONNX models through REST."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from meshplan import Client
from meshplan.schemas.studies import FrontierRequest
from meshplan.service.db.connections import connect
from meshplan.service.db.tokens import Tokens
from meshplan.service.settings import Settings
from tests.adapters.onnx.models import convnet
from tests.report.plans import HOSTILE_NAMES, named
from tests.schemas.examples import SMALL_MLP_FILE
from tests.service.running import PATIENCE_S, Server, eventually

PATIENCE_MS = PATIENCE_S * 1000


@pytest.fixture(scope="module")
def site(databases):
    database = databases.migrated("sqlite")
    engine = connect(Settings(database=database))
    token = Tokens(engine).create("team")
    engine.dispose()
    with Server(database) as server:
        server.http.headers["Authorization"] = f"Bearer {token}"
        yield server, token


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run .ci/install-chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser, site):
    """Signed in. The test fails on a console error, a dialog or a request to another host."""
    server, token = site
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
    page.goto(server.url)
    page.get_by_label("token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    yield page
    page.close()
    assert faults == []


def fill_in(page, graph, **fields):
    page.set_input_files("[name=graph]", {"name": "g", "mimeType": "text/plain", "buffer": graph})
    for name, text in fields.items():
        page.fill(f"[name={name}]", text)


def test_from_upload_to_report(page, site):
    name = HOSTILE_NAMES[0]
    fill_in(page, named(name).to_bytes(), devices="h100:4", memory="6.25GiB")
    with site[0].frozen_solver():
        page.get_by_role("button", name="Plan", exact=True).click()
        expect(page.locator("#state")).to_have_text("running", timeout=PATIENCE_MS)
    page.get_by_role("link", name="Open the report").wait_for()
    assert page.locator("#convergence polyline.best").get_attribute("points")
    page.get_by_role("link", name="Open the report").click()
    assert "fits in 6.25 GiB" in page.inner_text("#verdict")
    assert page.inner_text("h1") == f"{name} on h100:4"
    assert name in page.inner_text("#scopes") and name in page.inner_text("#largest")
    report = page.url

    page.goto(f"{site[0].url}/ui/plans")
    page.locator("#plans a").first.click()
    assert page.url == report
    page.go_back()
    page.get_by_role("button", name="Sign out").click()
    page.goto(report)
    assert page.inner_text("h1") == "Sign in"


def test_a_refusal_leads_to_a_budget_that_fits(page):
    fill_in(page, named("refused").to_bytes(), devices="h100", memory="3GiB")
    page.get_by_role("button", name="Plan", exact=True).click()
    page.get_by_role("link", name="Ask again with").click()
    page.get_by_role("button", name="Plan", exact=True).click()
    page.get_by_role("link", name="Open the report").click()
    assert "fits in" in page.inner_text("#verdict")


@pytest.mark.thorough
def test_a_frontier_fills_in(page):
    fill_in(page, SMALL_MLP_FILE.read_bytes(), devices="cpu", time_limit_s="0.5")
    page.get_by_role("button", name="against memory").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    rows = Path(download.value.path()).read_text().splitlines()
    points = sum(row.startswith("frontier,") for row in rows)
    assert page.locator("circle.point").count() == points > 1


def test_the_client_takes_the_turns_of_a_frontier(site):
    server, token = site
    asked = FrontierRequest(graph=named("=1+1"), devices="h100:4", solves=2)
    with Client(server.url, token) as client:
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
    http = site[0].http
    graph_hash = http.post("/v1/graphs", params={"dim": dims}, content=model()).json()["hash"]
    assert all(op.get("rule") for op in http.get(f"/v1/graphs/{graph_hash}").json()["ops"])
    asked = {"graph": graph_hash, "devices": "h100:2", "time_limit_s": 1}
    address = http.post("/v1/jobs", json=asked).headers["Location"]
    job = eventually(lambda: (now := http.get(f"{address}?wait=5").json())["finished_at"] and now)
    assert (job["state"], job["summary"]["warnings"]) == ("succeeded", [])
    assert "Data parallel across 2 devices" in http.get(f"/v1/plans/{job['plan_id']}/report").text
