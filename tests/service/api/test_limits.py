import asyncio
import gzip
import io
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Request

from meshplan import MeshplanError
from meshplan.service.api.bodies import Bodies
from meshplan.service.jobs.intake import GraphReader
from meshplan.service.jobs.screening import JsonShape, screen
from meshplan.service.limits import Limits
from meshplan.service.settings import Settings
from tests.schemas.examples import ROOT, mlp
from tests.service.running import eventually

PINS = [{"op": f"op{index}", "preserve": True} for index in range(50)]


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(
    ("name", "limit", "fields", "status"),
    [
        ("max_body_bytes", 999, {}, 413),
        ("max_depth", 8, {"graph": mlp([[[[[0]]]]])}, 422),
        ("max_values", 9, {}, 422),
        ("max_read_s", 1e-9, {"graph": mlp("x" * 50_000)}, 422),
        ("max_ops", 3, {}, 422),
        ("max_factors", 2, {}, 422),
        ("max_request_bytes", 999, {"options": {"pins": PINS}}, 422),
        ("max_devices", 3, {}, 422),
        ("max_mesh_axes", 1, {"options": {"mesh": [2, 2]}}, 422),
        ("max_layout_pairs", 3, {}, 422),
        ("max_upload_bytes", 40_000, {"graph": mlp("x" * 50_000)}, 429),
    ],
)
def test_past_a_limit_the_reply_names_its_setting(inside, name, limit, fields, status):
    reply = inside(**{name: limit}).submit(**{"graph": mlp()} | fields)
    assert (reply.status_code, "Retry-After" in reply.headers) == (status, status == 429)
    assert f"MESHPLAN_{name.upper()}" in reply.json()["detail"]


@pytest.mark.parametrize(("name", "limit"), [("max_queued_jobs", 2), ("max_stored_bytes", 4500)])
def test_a_project_at_its_quota_keeps_what_it_has_and_harms_no_other(inside, name, limit):
    api = inside(**{name: limit})
    replies = [api.submit(mlp(variant)) for variant in range(5)]
    assert (replies[0].status_code, replies[-1].status_code) == (202, 429)
    assert int(replies[-1].headers["Retry-After"]) > 0
    assert name.upper() in replies[-1].json()["detail"]
    assert api.submit(mlp(0)).json() == replies[0].json()
    assert api.desk.ask(project="another").state == "queued"


def test_open_waits_are_limited_and_end_with_their_job(inside):
    api = inside(max_open_waits=1)
    path = api.submit(mlp()).headers["Location"]
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(api.get, path, params={"wait": 60}) for _ in range(2)]
        eventually(lambda: any(wait.done() for wait in waits))
        assert api.get(path).status_code == api.delete(path).status_code == 200
    served, refused = sorted((wait.result() for wait in waits), key=lambda r: r.status_code)
    assert (served.json()["state"], refused.status_code) == ("cancelled", 429)
    assert refused.headers["Retry-After"]


def test_an_upload_that_stalls_gives_its_allowance_back():
    bodies = Bodies(Limits(max_read_s=0.01, max_upload_bytes=60_000))

    async def stall():
        pieces = asyncio.Queue()
        pieces.put_nowait({"type": "http.request", "body": b" " * 50_000, "more_body": True})
        await bodies.read(Request({"type": "http", "headers": []}, pieces.get), "p", GraphReader())

    for _ in range(2):
        with pytest.raises(MeshplanError, match="stopped arriving"):
            asyncio.run(stall())


def test_the_manual_has_every_setting():
    manual = (ROOT / "docs/reference.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in manual] == []


@pytest.mark.parametrize("filling", [b" ", b"[", b"[],", b'"'])
def test_a_gzip_bomb_is_refused_a_piece_at_a_time(filling):
    bomb = io.BytesIO(gzip.compress(filling * 2**20) * 4096)
    tracemalloc.start()
    try:
        with pytest.raises(MeshplanError, match="over the limit"):
            screen(bomb, Limits())
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


def test_nesting_is_followed_across_pieces_strings_and_escapes():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices('[]{},"\\ a', k=rng.randrange(6)))
        if depth == 0:
            return text
        items = [value(depth - 1), *(value(rng.randrange(depth)) for _ in range(rng.randrange(2)))]
        return rng.choice([items, {text + str(place): item for place, item in enumerate(items)}])

    for _ in range(300):
        depth, size, shape = rng.randrange(7), rng.randrange(1, 9), JsonShape()
        body = json.dumps(value(depth)).encode(rng.choice(["utf-8", "utf-16"]))
        for start in range(0, len(body), size):
            shape.read(body[start : start + size])
        assert shape.deepest == depth, body
