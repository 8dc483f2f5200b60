import contextlib
import gzip
import hashlib
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan import Devices, Graph, InputError
from meshplan.schemas.job import JobRequest
from meshplan.schemas.publish import json_schemas
from tests.schemas.examples import DEVICES_FILE, MLP_FILE, ROOT, mlp, mlp_json

seeded = settings(derandomize=True, deadline=None, database=None)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)


def shuffled(content, random):
    if isinstance(content, list):
        return [shuffled(item, random) for item in content]
    if isinstance(content, dict):
        keys = random.sample(list(content), len(content))
        return {key: shuffled(content[key], random) for key in keys}
    return content


def places(content):
    """Every (container, key) in a JSON value."""
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content)):
            yield content, key
            yield from places(content[key])


def test_the_documented_hash_vectors_hold():
    page = (ROOT / "examples/hash-vectors.txt").read_text()
    vectors = re.findall(r"^given +(.*)\ncanonical +(.*)\nhash +(.*)$", page, re.MULTILINE)
    assert len(vectors) == 3
    for text, canonical, digest in vectors:
        assert hashlib.sha256(canonical.encode()).hexdigest() == digest
        assert Graph.from_bytes(text.encode()).hash == digest
    assert mlp().hash in page


@settings(seeded, max_examples=20)
@given(st.randoms(use_true_random=True), st.text(), st.sampled_from([None, 0, 4]), st.booleans())
def test_the_hash_ignores_presentation(random, title, indent, with_defaults):
    original = mlp({"b": 1, "a": 2})
    content = original.model_dump(mode="json", exclude_defaults=not with_defaults)
    content |= {"title": title, "metadata": {"note": title}}
    content["ops"][0]["rule"] = "  b   d ,d f->b f "
    content["ops"][0]["flops"] = 8_800_000_000_000
    text = json.dumps(shuffled(content, random), indent=indent)
    assert Graph.from_bytes(gzip.compress(text.encode())).hash == original.hash


def test_the_hash_follows_every_field_of_an_op():
    changes = [
        {"name": "other"}, {"kind": "relu"}, {"scope": "other"}, {"attributes": {"a": 1}},
        {"flops": 1}, {"moved_bytes": 0}, {"workspace_bytes": 1}, {"time_s": 0}, {"random": True},
        {"impure": True}, {"overwrites": []}, {"rule": "b f! -> b f"}, {"linear": [[0]]}, {},
    ]  # fmt: skip
    hashes = set()
    for change in changes:
        content = mlp_json()
        content["ops"][1] |= change
        hashes.add(Graph.parse(content).hash)
    assert len(hashes) == len(changes)


def test_a_changed_copy_does_not_keep_the_hash():
    graph = mlp()
    assert graph.hash != graph.model_copy(update={"target": "cpu"}).hash


@settings(seeded, max_examples=300)
@given(st.data(), json_values)
def test_any_one_change_gives_a_graph_or_an_input_error(data, value):
    content = mlp_json()
    spots = list(places(content))
    container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    container[key] = value
    with contextlib.suppress(InputError):
        graph = Graph.parse(content)
        assert Graph.from_bytes(graph.to_bytes()).hash == graph.hash


@pytest.mark.parametrize("name", ["graph.json", "graph.json.gz"])
def test_a_saved_graph_loads_equal(tmp_path, name):
    mlp().save(tmp_path / name)
    assert Graph.load(tmp_path / name) == mlp()
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(encoding):
    data = MLP_FILE.read_text().replace("\n", "\r\n").encode(encoding)
    assert Graph.from_bytes(data).hash == mlp().hash


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not JSON"),
        (b'{"ops": [', "line 1 column 10"),
        (b"\x80\x04\x95", "not JSON"),
        (b"[]", "an object"),
        (b"[" * 100_000, "nested too deeply"),
        (gzip.compress(b"{}" * 50)[:-6], "gzip data is damaged"),
    ],
    ids=["empty", "cut", "binary", "list", "deep", "cut gzip"],
)
def test_an_unreadable_file_is_refused_by_name(tmp_path, data, words):
    (tmp_path / "g.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"g\.json: .*{words}"):
        Graph.load(tmp_path / "g.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"graph": "abc"}, "graph: give a graph, or its hash"),
        ({"graph": mlp_json() | {"mode": "infer"}}, "Bad graph: op 'loss_dy'"),
        ({"devices": {"memory": 1}}, "Did you mean 'memory_bytes'"),
        ({"time_limit": 5}, "Did you mean 'time_limit_s'"),
        (
            {"options": {"recipie": "ddp"}},
            "options: unknown field 'recipie'. Did you mean 'recipe'",
        ),
    ],
)
def test_a_bad_job_request_is_explained(change, words):
    with pytest.raises(InputError, match=words):
        JobRequest.parse({"graph": "0" * 64, "devices": "h100"} | change)


def test_the_published_schemas_are_current():
    published = {file.name: file.read_text() for file in (ROOT / "docs/schemas").iterdir()}
    assert published == json_schemas(), "Run `make schemas`."


@pytest.mark.parametrize(("name", "file"), [("graph", MLP_FILE), ("devices", DEVICES_FILE)])
def test_the_examples_meet_their_schemas(name, file):
    schema, content = (
        json.loads(json_schemas()[f"{name}.schema.json"]),
        json.loads(file.read_text()),
    )
    jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content | {"surplus": 1}, schema)


def test_devices_count_all_levels():
    assert Devices.load(DEVICES_FILE).count == 4
