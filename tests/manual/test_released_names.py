"""Every name that the manual of release 0.1.0 showed still works.

Users' scripts hold these names, so the lists only grow.
"""

import inspect
import re
import tomllib
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer.main

import meshplan
from meshplan.cli.app import app
from meshplan.service.settings import Settings
from meshplan.simulator.cost.presets import preset_devices
from tests.schemas.examples import ROOT
from tests.service.running import Server

IMPORTS = """
    meshplan:Graph.load meshplan:Plan.load meshplan:Plan.save meshplan:JobRequest
    meshplan:InputError meshplan:NoPlanError meshplan:InvalidPlanError meshplan:MissingExtraError
    meshplan:MeshplanError meshplan:SolverError meshplan:ServiceError
    meshplan:Client.upload_graph meshplan:Client.has_graph meshplan:Client.get_graph
    meshplan:Client.submit_job meshplan:Client.list_jobs meshplan:Client.get_job
    meshplan:Client.cancel_job meshplan:Client.search_setups meshplan:Client.trace_frontier
    meshplan:Client.list_plans meshplan:Client.get_plan meshplan:Client.search
    meshplan:Client.__enter__ meshplan.solver.choose:Problem
"""
CAPTURE = "model args kwargs loss_fn rules optimizer precision mode target"
PARAMETERS = {
    "meshplan:capture": f"{CAPTURE} time_ops",
    "meshplan:optimize": f"{CAPTURE} memory devices mesh time_limit server compile options",
    "meshplan:apply": "model plan mesh inputs loss_fn compile",
    "meshplan:plan": "graph devices memory time_limit server options",
    "meshplan:search": "graph devices memory global_batch options",
    "meshplan:verify": "graph plan",
    "meshplan:Client": "url token timeout_s retry_s",
    "meshplan:Client.plan": "graph devices memory",
    "meshplan.solver.choose:Problem.of": "costs edges tables usages limit",
    "meshplan.solver.choose:choose": "problem seconds work_limit start",
}
OPTIONS = """
    mesh objective recipe accumulate deep seed work_limit pins collectives bucketed overlap reuse
    fused hold_gradients arena alignment inputs
"""
PLAN_ATTRIBUTES = """
    tensors values given phases buckets arena.size_bytes arena.offsets arena.workspaces ordering
    target memory_bytes edges split_points reuses choices.recomputed choices.repeated
    summary.status summary.step_time_s summary.lower_bound_s summary.gap summary.peak_bytes
    summary.arena_peak_bytes summary.min_memory_bytes summary.min_memory_proved summary.peak
    summary.search_space summary.throughput summary.request.devices.levels
"""
SOLVE = "--devices --mesh --memory --time-limit --pins --fused --dim --server -o --json"
DATABASE = "--data --database"
COMMANDS = {
    "capture": "-o --batch --seq --precision --optimizer --mode --target --time-ops",
    "profile": "-o --target",
    "plan": f"""{SOLVE} --seed --work-limit --recipe --compare --what-fits --accumulate --objective
        --no-deep --collectives --bucketed --no-overlap --no-reuse --no-hold-gradients --arena
        --alignment --inputs --answer""",
    "search": f"""{SOLVE} --global-batch --max-solves --graph-output --recipe --no-hold-gradients
        --inputs""",
    "frontier": f"{SOLVE} --solves --csv --accumulate",
    "report": "-o --title",
    "timeline": "-o --dim",
    "verify": "--dim",
    "serve": f"{DATABASE} --host --port --workers --no-auth --demo",
    "worker": f"{DATABASE} --workers",
    "jobs list": "--server --json --state --limit",
    "jobs show": "--server --json",
    "jobs cancel": "--server --json",
    "plans list": "--server --json --devices --memory --limit",
    "plans show": "--server --json -o",
    "tokens create": DATABASE,
    "tokens list": DATABASE,
    "tokens revoke": DATABASE,
    "backup": DATABASE,
    "restore": DATABASE,
}
# Each route has its operation id, and then its query parameters.
ROUTES = {
    "POST /v1/graphs": "upload_graph dim",
    "HEAD /v1/graphs/{}": "has_graph",
    "GET /v1/graphs/{}": "get_graph",
    "POST /v1/jobs": "submit_job",
    "GET /v1/jobs": "list_jobs state limit cursor",
    "GET /v1/jobs/{}": "get_job wait",
    "DELETE /v1/jobs/{}": "cancel_job",
    "POST /v1/setups": "search_setups",
    "POST /v1/frontier": "trace_frontier",
    "GET /v1/graphs/{}/plans": "list_plans devices memory limit cursor",
    "GET /v1/plans": "list_all_plans devices memory limit cursor",
    "GET /v1/plans/{}": "get_plan",
    "GET /v1/plans/{}/report": "get_report",
    "GET /healthz": "get_health",
    "GET /readyz": "get_readiness",
    "GET /metrics": "get_metrics",
}
METRICS = """
    queue_depth jobs_running workers database_up jobs_ended_total job_waiting_seconds
    job_solving_seconds plan_gap cache_hits_total cache_joins_total cache_misses_total
    request_seconds
"""
SETTINGS = """
    HOST PORT NO_AUTH DATA DATABASE WORKERS ALLOWED_HOSTS LOG_LEVEL SOLVER_THREADS
    SOLVER_MEMORY_BYTES SOLVER_GRACE_S DRAIN_S HEARTBEAT_S HEARTBEAT_FILE REMEMBER_FAILURE_S
    KEEP_JOBS_S KEEP_UNUSED_S MAX_BODY_BYTES MAX_DEPTH MAX_VALUES MAX_READ_S MAX_READ_BYTES MAX_OPS
    MAX_FACTORS MAX_REQUEST_BYTES MAX_DEVICES MAX_MESH_AXES MAX_LAYOUT_PAIRS MAX_TIME_LIMIT_S
    MAX_SEARCH_SOLVES MAX_OPEN_WAITS MAX_UPLOAD_BYTES MAX_QUEUED_JOBS MAX_STORED_BYTES
"""
PRESETS = "a100 a100-40gb a100-80gb h100 h200 b200 mi300x tpu-v5e tpu-v5p cpu"
MAKE_TARGETS = "install run test bench format schemas pins"
EXTRAS = "solver onnx server torch"
SCRIPTS = {
    "benchmarks/accuracy.py": "--data --cache --chart --fit",
    "benchmarks/compiled.py": "",
    "benchmarks/cuda.py": "",
    "benchmarks/faults.py": "",
    "benchmarks/fuzz.py": "",
    "benchmarks/passes.py": "--losses",
    "benchmarks/peers.py": "--models --threads --rounds",
    "benchmarks/public.py": "--data --baseline --baseline-seconds",
    "benchmarks/service.py": "--graph",
    "benchmarks/targets.py": "",
    "benchmarks/this_machine.py": "--chart",
    "examples/finetune_gpt2.py": "",
    "examples/run_plan.py": "--seed",
    "examples/train_ranks.py": "--server --mesh",
}


def missing(names, known):
    return set(names.split()) - set(known)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture(scope="module")
def graph():
    return meshplan.Graph.load(ROOT / "examples/mlp.json")


@pytest.mark.parametrize("name", IMPORTS.split())
def test_a_python_name_is_where_it_was(name):
    assert callable(resolve_name(name))


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_takes_its_parameters(name):
    assert not missing(PARAMETERS[name], inspect.signature(resolve_name(name)).parameters)


def test_results_have_their_attributes(service, graph):
    found = meshplan.search(graph, "h100", global_batch=65536, max_solves=1, server=service.url)
    attrgetter(*PLAN_ATTRIBUTES.split())(found.plan)
    attrgetter(*OPTIONS.split())(found.plan.summary.request.options)
    assert found.search.setups and found.graph.hash
    assert meshplan.verify(found.graph, found.plan).peak_bytes


def test_the_kernels_are_compiled_by_the_same_module():
    assert '"__main__"' in Path(find_spec("meshplan.solver.precompile").origin).read_text()


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_takes_its_flags(words):
    command = typer.main.get_command(app)
    for word in words.split():
        command = command.commands[word]
    flags = [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]
    assert not missing(COMMANDS[words], flags)


def test_routes_keep_their_operation_ids_and_parameters(service):
    operations = {
        f"{method.upper()} {re.sub('{[^}]*}', '{}', path)}": operation
        for path, methods in service.http.get("/openapi.json").json()["paths"].items()
        for method, operation in methods.items()
    }
    for route, names in ROUTES.items():
        operation = operations[route]
        parameters = [parameter["name"] for parameter in operation.get("parameters", ())]
        assert not missing(names, [operation["operationId"], *parameters]), route
    assert all(service.http.get(page).is_success for page in ("/", "/docs"))


def test_metrics_keep_their_names(service):
    names = re.findall(r"^# TYPE meshplan_(\w+)", service.http.get("/metrics").text, re.MULTILINE)
    assert not missing(METRICS, names)


def test_settings_keep_their_variables():
    assert Settings.model_config["env_prefix"] == "MESHPLAN_"
    assert not missing(SETTINGS.lower(), Settings.model_fields)


@pytest.mark.parametrize("name", ["MESHPLAN_TOKEN", "MESHPLAN_SERVER", "MESHPLAN_CACHE_DIR"])
def test_the_clients_variables_are_still_read(name):
    files = (file for part in ("adapters", "cli", "client") for file in (ROOT / part).rglob("*.py"))
    assert any(f'"{name}"' in file.read_text() for file in files)


@pytest.mark.parametrize("preset", PRESETS.split())
def test_a_preset_keeps_its_name(preset):
    assert preset_devices(f"{preset}:2x4").count == 8


def test_make_targets_and_extras_keep_their_names():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert not missing(MAKE_TARGETS, targets)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not missing(EXTRAS, project["optional-dependencies"])


@pytest.mark.parametrize("path", SCRIPTS)
def test_a_script_takes_its_flags(path):
    assert not missing(SCRIPTS[path], re.findall(r'"(--[\w-]+)"', (ROOT / path).read_text()))
