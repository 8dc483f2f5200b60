import math

from benchmarks.baselines.plain_joint import step_time_s
from benchmarks.public import Row, table
from benchmarks.targets import with_row
from meshplan.solver import solve
from meshplan.solver.engines.clock import Clock
from tests.solver.graphs import chain, request


def test_a_run_replaces_its_own_rows_and_keeps_a_baseline_that_it_skipped():
    def page(*rows):
        return "# Title\n\n" + "\n".join(table(rows)) + "\n\nThe method.\n"

    first, second = Row("A", "1 s", "2 s", False, "9 s"), Row("B", "1 s", "1 s", True, "8 s")
    assert with_row(page(first), second) == page(first, second)
    again = Row("A", "1 s", "0.5 s", True)
    assert with_row(page(first, second), again) == page(again._replace(baseline="9 s"), second)


def test_the_plain_baseline_finds_the_optimum_of_a_small_graph():
    graph = chain(8)
    plain = solve(graph, request(graph)).summary
    asked = request(graph, memory=plain.peak_bytes - 2 * 4096, deep=False)
    best_s = solve(graph, asked).summary.step_time_s
    assert best_s > plain.step_time_s
    assert math.isclose(step_time_s(graph, asked, Clock.start()), best_s)
