"""Each framework's launch says what was planned. `make test-exports` adds their own parsers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import meshplan
from tests.adapters.exports import readers
from tests.adapters.exports.cases import CASES, MODELS, environment, searched, truth

VENVS = os.environ.get("MESHPLAN_EXPORT_VENVS")
EVERY = [
    pytest.param(case, id=str(case), marks=[pytest.mark.thorough] * (place > 0))
    for cases in CASES.values()
    for place, case in enumerate(cases)
]


def layers_of(case):
    config = MODELS[case.model]
    return config.get("num_hidden_layers") or config["n_layer"]


def assert_is_as_planned(read, case):
    planned = truth(searched(case))
    planned["ranks"] = planned["devices"]
    assert {"micro_batch", "global_batch", "checkpointed", "sharding"} <= read.keys()
    assert read == {name: planned[name] for name in read}
    assert all(planned[name] == 1 for name in {"tp", "pp", "cp", "ep"} - read.keys())


@pytest.mark.parametrize("case", EVERY)
def test_a_launch_has_the_plans_degrees_batch_and_recomputation(case):
    plan = meshplan.Plan.from_bytes(searched(case).plan.to_bytes())
    launch = meshplan.export(plan)
    pastes = [paste.text for paste in launch.pastes]
    assert_is_as_planned(readers.plainly(case.runtime, launch.text, pastes, layers_of(case)), case)


@pytest.mark.skipif(not VENVS, reason="needs the frameworks: make test-exports")
@pytest.mark.parametrize("runtime", CASES)
def test_the_frameworks_own_parser_reads_what_was_planned(runtime, tmp_path):
    launches = {}
    for number, case in enumerate(CASES[runtime]):
        suffix = Path(meshplan.export(searched(case).plan).file_name).suffix
        launch = meshplan.export(searched(case).plan, file_name=f"case_{number}{suffix}")
        (tmp_path / launch.file_name).write_text(launch.text)
        launches[str(case)] = launch.file_name, [p.text for p in launch.pastes], layers_of(case)
    (tmp_path / "launches.json").write_text(json.dumps(launches))
    python = Path(VENVS, runtime, "bin/python").absolute()
    command = [python, readers.__file__, runtime, tmp_path]
    ended = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    refused = [f"{name}: {read}" for name, read in found.items() if isinstance(read, str)]
    assert not refused, "\n".join(refused)
    for case in CASES[runtime]:
        assert_is_as_planned(found[str(case)], case)
