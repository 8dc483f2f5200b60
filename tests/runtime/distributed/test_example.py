import runpy
from pathlib import Path

import pytest

from tests.service.running import Server

EXAMPLE = Path(__file__).parents[3] / "examples/train_ranks.py"


def example(*arguments):
    script = runpy.run_path(str(EXAMPLE))
    return script["train"](script["parser"].parse_args(arguments))


@pytest.mark.thorough
def test_the_example_trains_under_a_plan_from_the_service(ranks, tmp_path):
    with Server(tmp_path) as server:
        options = ("--steps", "3", "--seq", "16", "--time-limit", "1", "--memory", "1GiB")
        by_rank = ranks.run(example, "--server", server.url, *options)
    assert all(losses == by_rank[0] for losses in by_rank)
    assert by_rank[0][-1] < by_rank[0][0]
