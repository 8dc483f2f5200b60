import json

import pytest

from meshplan.schemas.errors import InputError, InvalidPlanError
from meshplan.solver.contests.checks import check_sharding
from meshplan.solver.contests.xla import decode_sharing_rows, is_xla, read_xla


def content(part=None, name=None, value=None):
    """time    0 1 2 3 4 5
    node 0  =====
    node 1      =====
    node 2          =
    """
    problem = {
        "nodes": {
            "costs": [[1, 2], [10**18, 3, 4], [5, 6]],
            "usages": [[7, 1], [0, 4, 2], [9, 0]],
            "intervals": [[0, 3], [2, 5], [4, 5]],
        },
        "edges": {
            "nodes": [[0, 1], [2, 1], [0, 0]],
            "costs": [[0, 10, 20, 30, 2**64, 50], [0, 10, 20, 30, 2**64, 50], [100, 0, 0, 200]],
        },
        "usage_limit": 10,
    }
    if name:
        (problem[part] if part else problem)[name] = value
    return {"problem": problem}


def test_the_format_is_known_by_its_content():
    assert is_xla(content())
    assert not any(map(is_xla, [[], {"nodes": [], "links": []}, {"problem": 3}]))


def test_forbidden_costs_become_none_and_equal_tables_are_shared():
    problem = read_xla(content())
    assert problem.node_costs[1] == [None, 3, 4]
    assert problem.tables[0] == [0, 10, 20, 30, None, 50]
    assert problem.edge_tables == [0, 0, 1]


def test_an_answer_is_scored():
    assert check_sharding(read_xla(content()), [0, 2, 1]) == (1 + 4 + 6 + 20 + 50 + 100, 9)


def test_without_a_limit_any_peak_fits():
    unlimited = content()
    del unlimited["problem"]["usage_limit"]
    assert check_sharding(read_xla(unlimited), [0, 1, 0]).peak == 13


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 2], "2 strategies for 3 nodes"),
        ([0, -1, 1], "Node 1 has no strategy -1"),
        ([0, 0, 1], "Strategy 0 of node 1 is forbidden"),
        ([1, 1, 0], "node 0 is forbidden with strategy 1 of node 1"),
        ([0, 2, 0], "Usage is 11 at time 4, over the limit of 10"),
    ],
)
def test_a_wrong_answer_is_rejected(labels, message):
    with pytest.raises(InvalidPlanError, match=message):
        check_sharding(read_xla(content()), labels)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([], "no object named 'problem'"),
        (content(None, "edges", None), "edges.nodes is missing or not a list. Give edges"),
        (content(None, "usage_limit", -1), "usage_limit holds -1. Use a number from 0"),
        (content("nodes", "usages", [[1, 1]]), "nodes.usages has 1 entries. Give it 3"),
        (content("nodes", "usages", [[1], [1], [1]]), "usages[0] has 1 entries. Give it 2"),
        (content("nodes", "costs", [[], [1], [1]]), "nodes.costs[0] is empty"),
        (content("nodes", "costs", [3, [1], [1]]), "nodes.costs[0] is not a list"),
        (content("nodes", "costs", [[1.5], [1], [1]]), "holds 1.5. Write whole numbers"),
        (content("nodes", "costs", [[-(10**18)], [1], [1]]), "Use a cost above"),
        (content("nodes", "intervals", [[0], [0], [0]]), "Give it 2, a start and an end"),
        (content("edges", "nodes", [[0, 3]] * 3), "nodes[0] holds 3. Use a number from 0 to 2"),
        (content("edges", "costs", [[0]] * 3), "Give it 6, one per pair of strategies"),
        (content("edges", "costs", [[[0]] * 6] * 3), "edges.costs[0] holds [0]"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(wrong, message):
    with pytest.raises(InputError) as refusal:
        read_xla(wrong)
    assert message in str(refusal.value)


LONG = list(range(100))


@pytest.mark.parametrize("indent", [None, 2])
def test_long_rows_are_decoded_once_and_nothing_else_changes(indent):
    traps = [f'\\" {LONG} NaN \\', float("-inf"), [*LONG, 0.5], [*LONG, -1], [1]]
    content = {"problem": {"rows": [LONG, *traps, LONG[::-1], LONG]}}
    decoded = decode_sharing_rows(json.dumps(content, indent=indent).encode())
    assert decoded == content
    assert decoded["problem"]["rows"][0] is decoded["problem"]["rows"][-1]


@pytest.mark.parametrize("fault", [f"{LONG} 1", str(LONG).replace("50,", "50,,"), '"open'])
def test_a_fault_in_the_json_is_placed_in_the_file_as_it_is(fault):
    text = f'{{"problem": [{LONG}, {fault}]}}'
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(text)
    with pytest.raises(InputError, match=f"char {expected.value.pos}"):
        decode_sharing_rows(text.encode())
