import pytest

pytest.importorskip("torch")

import torch

from benchmarks import cuda
from tests.runtime.compiling.cases import compiled_runs, quickly_built


def test_the_race_for_a_gpu_runs_at_a_tiny_size_on_the_cpu(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", str(tmp_path))
    flags = "--device cpu --size tiny --models llama --peers budget-0.5 liger --rounds 1 --warm"
    flags += f" --backend aot_eager_decomp_partition --threads {torch.get_num_threads()}"
    with quickly_built(), compiled_runs() as runs:
        cuda.main(flags.split())
    lines = capsys.readouterr().out.splitlines()
    race, liger, training = (
        line[2:-2].split(" | ") for line in lines if line.startswith("| llama")
    )
    assert runs
    assert float(race[5]) <= float(race[2])
    assert float(race[8]) < 1e-4
    assert liger[-1].startswith("not run")
    assert training[-1] == "met"
