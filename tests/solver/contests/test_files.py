"""The readers of buffer lists and node-link graphs, and the checkers of their answers."""

import gzip
import json

import pytest

from meshplan.cli.inputs import read_input
from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.solver.contests.buffer_list import write_offsets
from meshplan.solver.contests.checks import check_offsets, check_runs
from meshplan.solver.contests.problems import BufferList, ListedBuffer, RematGraph, RematNode

HEADER = "id,lower,upper,size\n"
BUFFERS = BufferList((ListedBuffer("007", 0, 2, 8), ListedBuffer("né, b", 1, 3, 4)))
GRAPH = RematGraph((RematNode(0, 1, 10, ()), RematNode(1, 2.5, 20, (0,))))
NODES = [{"id": 0, "cost_cpu": 1, "cost_ram": 10}, {"id": 1, "cost_cpu": 2.5, "cost_ram": 20.0}]
LINK = {"source": 0, "target": 1}


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "any.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_input(tmp_path / "any.txt")

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        HEADER + '007,0,2,8\n"né, b",1,3,4',
        gzip.compress((HEADER + '007,0,2,8\n"né, b",1,3,4\n').encode(), mtime=0),
        "\ufeffID;Lower;Upper;Size\r\n007;0;2;8,0\r\n;;;\r\n\r\nné, b;1;3;4\r\n",
        "Buffers, all\n\nsize\tnote\t upper\tlower\tid\n8\tx\t2\t0\t007\n 4.00\t\t3\t1\tné, b\n",
        "sep=|\rid|lower|upper|size\r007|0|2|8.000e+00|\rid|lower|upper|size\rné, b|1|3|4",
    ],
)
def test_a_buffer_list_may_be_saved_in_many_ways(read, content):
    assert read(content) == BUFFERS


@pytest.mark.parametrize(
    "content",
    [
        {"nodes": NODES, "links": [LINK]},
        {"nodes": NODES[::-1], "edges": [LINK, LINK | {"key": 1}], "multigraph": True},
        {"nodes": [{"duration": 1, "out_cost": 10}, {"duration": 2.5, "out_cost": 20}],
         "links": [{"0": 0, "1": 1}], "graph": {"order": [0, 1]}},
    ],
)  # fmt: skip
def test_a_graph_may_be_spelled_in_many_ways(read, content):
    assert read(content) == GRAPH


def test_the_stated_order_is_the_graphs_order(read):
    graph = read({"nodes": NODES, "links": [], "graph": {"order": [1, 0]}})
    assert [node.id for node in graph.nodes] == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Notes", "not JSON, nor a buffer list"),
        ('{"nodes": [', "not JSON: Expecting value"),
        (HEADER.encode() + b"n\xe9,0,1,1", "line 2 is not UTF-8"),
        (HEADER, "line 1: no rows follow"),
        ("id,lower,end,size\n", "no columns named 'upper'"),
        ("id,lower,upper,size,Size\n", "2 columns named 'size'"),
        (HEADER + "a,0,1\n", "line 2: it has 3 cells"),
        (HEADER + "a,0,1,1,024\n", "line 2: it has 5 cells"),
        (HEADER + "\na,0,1,1.000\n", "line 3: size is '1.000'"),
        (HEADER + "a,0,1.05E+06,1\n", "upper is '1.05E"),
        (HEADER + "a,0,1,2.5\n", "size is '2.5'"),
        (HEADER + "a,0,1,2\nb,1,2,3\nTotal,1,3,5\n", "line 4: 'Total' looks like the sum"),
        (HEADER + "a,0,1,-1\n", "size is -1"),
        (HEADER + "a,1,1,1\n", "upper is 1 and lower is 1"),
        (HEADER + ",0,1,1\n", "the id is empty"),
        (HEADER + "a,0,1,1\na,1,2,1\n", "line 3: the id 'a' is also on line 2"),
        (HEADER + f"a,0,1,{'9' * 18}\nb,0,1,{'9' * 18}\n", "add up to over"),
        ({"nodes": [], "links": []}, "no nodes"),
        ({"nodes": NODES}, "'links' is not a list"),
        ({"nodes": NODES, "links": [], "directed": False}, "not directed"),
        ({"nodes": NODES * 2, "links": []}, "two nodes have the id 0"),
        ({"nodes": [{"id": [0, 1]}], "links": []}, "has the id"),
        ({"nodes": [{"cost_ram": 1}], "links": []}, "neither 'cost_cpu' nor 'duration'"),
        ({"nodes": [NODES[0] | {"cost_cpu": float("nan")}], "links": []}, "the cost nan"),
        ({"nodes": [NODES[0] | {"cost_ram": 1.5}], "links": []}, "the size 1.5"),
        ({"nodes": NODES, "links": [LINK | {"target": "1"}]}, r"links\[0\] names '1'"),
        ({"nodes": NODES[::-1], "links": [LINK, LINK | {"target": 0}]}, "node 0 depends on itself"),
        ({"nodes": NODES, "links": [], "graph": {"order": [0, 0]}}, "graph.order"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_column_that_would_change_the_problem_is_not_ignored_silently(read):
    with pytest.warns(UserWarning, match="'alignment' is ignored"):
        read("id,lower,upper,size,alignment\na,0,1,1,64")


def test_ids_stay_text_in_a_spreadsheet():
    ids = ["=1+1", " @a", "-a", "+1+1", "-1", "a=b"]
    problem = BufferList(tuple(ListedBuffer(name, 0, 1, 1) for name in ids))
    with pytest.warns(UserWarning, match="apostrophe"):
        rows = write_offsets(problem, range(len(ids))).splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["'=1+1", "' @a", "'-a", "'+1+1", "-1", "a=b"]


def test_the_checkers_reject_broken_answers():
    assert check_offsets(BUFFERS, [4, 0]) == 12
    for offsets in ([3, 0], [0, 7], [0, 0], [-8, 0], [0]):
        with pytest.raises(InvalidPlanError):
            check_offsets(BUFFERS, offsets)
    assert check_runs(GRAPH, [0, 1, 0]) == (4.5, 30)
    for runs in ([0], [1, 0], [0, 1, 2]):
        with pytest.raises(InvalidPlanError):
            check_runs(GRAPH, runs)
