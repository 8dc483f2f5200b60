"""Each test has a plan that the verifier accepts, and the same plan with one rule broken."""

from functools import partial

import pytest

from meshplan.schemas.errors import InputError
from tests.simulator.sketch import check, graph_of, op, rejected

PARAMETER, OUTPUT = {"role": "parameter"}, {"role": "output"}


def test_a_parameter_rests_in_one_layout_for_all_its_users():
    rule = {"rule": "a b -> a b"}
    graph = graph_of(op("f: w > a", **rule), op("g: w > b", **rule), w=PARAMETER)
    run = partial(check, graph, mesh=(2,), rests=["w@S0"])
    run("compute f w@S0 > a@S0; compute g w@S0 > b@S0")
    with rejected("not_made"):
        run("compute f w@S0 > a@S0; compute g w@S1 > b@S1")


def reduced(second="all_reduce b@P,R b", b=None, offsets=None, buckets=("a b",), **options):
    """Two partial sums of 36 bytes, reduced in one bucket while `work` runs."""
    _, source, target = second.split()
    summed = {"strategies": [{"inputs": ["R"], "outputs": ["P"]}]}
    graph = graph_of(
        op("f: w > a", **summed), op("g: w > b", **summed), op("work: x > y", flops=1e3),
        w=PARAMETER, b=b or {}, y={"shape": []},
    )  # fmt: skip
    steps = (
        f"compute f w > a@P,R; compute g w > {source}; all_reduce a@P,R a; {second};"
        f"compute work x > y; wait a; wait {target}"
    )
    offsets = {"a": 0, target: 64} | (offsets or {})
    return check(graph, steps, (2, 2), buckets=buckets, offsets=offsets, **options)


@pytest.mark.parametrize(
    ("problem", "change"),
    [
        ("bucket_collectives", {"second": "reduce_scatter b@P,R b@S0,R"}),
        ("bucket_collectives", {"second": "all_reduce b@R,P b"}),
        ("bucket_dtypes", {"b": {"dtype": "float16"}}),
    ],
    ids=["kind", "group", "dtype"],
)
def test_a_buckets_members_are_alike(problem, change):
    reduced()
    reduced(buckets=(), **change)
    members = "a " + change.get("second", "b").split()[-1]
    with rejected(problem):
        reduced(buckets=[members], **change)


def test_a_bucket_has_two_members_or_more():
    with pytest.raises(InputError, match="at least 2"):
        reduced(buckets=["a"])


def test_no_member_of_a_bucket_depends_on_another():
    summed = {"strategies": [{"inputs": ["R"], "outputs": ["P"]}]}
    graph = graph_of(
        op("work: x > y", flops=1e3), op("f: w > a", **summed), op("between: a > c"),
        op("g: c > b", **summed), w=PARAMETER,
    )  # fmt: skip
    run = partial(check, graph, mesh=(2,), offsets={"a": 0, "b": 64})
    first = "compute work x > y; compute f w > a@P; all_reduce a@P a"
    second = "compute between a > c; compute g c > b@P; all_reduce b@P b"
    run(f"{first}; wait a; {second}; wait b")
    with rejected("bucket_order"):
        run(f"{first}; wait a; {second}; wait b", buckets=["a b"])
    with rejected("not_arrived"):
        run(f"{first}; {second}; wait a; wait b", buckets=["a b"])


@pytest.mark.parametrize("offsets", [{"b": 36}, {"b": 128}, {"a": 4, "b": 68}])
def test_slices_are_adjacent_and_padded_to_64_bytes_whatever_the_alignment(offsets):
    reduced(alignment=4)
    with rejected("bucket_slice"):
        reduced(alignment=4, offsets=offsets)


def test_nothing_else_lies_in_a_buckets_backing_buffer():
    reduced(alignment=4, offsets={"y": 40}, buckets=())
    with rejected("bucket_padding"):
        reduced(alignment=4, offsets={"y": 40})
    with rejected("overlap"):
        reduced(offsets={"y": 64})


def test_a_preserved_tensor_stays_out_of_buckets():
    pins = [{"tensor": name, "preserve": True} for name in "ab"]
    reduced(pins=pins, buckets=())
    for some in (pins, pins[:1]):
        with rejected("pinned_bucket"):
            reduced(pins=some)


@pytest.mark.parametrize("role", ["parameter", "buffer", "state", "input"])
def test_a_tensor_that_outlives_the_step_is_no_donor(role):
    donor = {"role": role, "state_of": "w" if role == "state" else None}
    graph = graph_of(op("f: d w > y", overwrites=[0]), d=donor, w=PARAMETER)
    check(graph, "compute f d w > y")
    with rejected("protected"):
        check(graph, "compute f d! w > y")


def test_a_tensor_that_outlives_the_step_is_no_receiver():
    with pytest.raises(InputError, match="writes the parameter"):
        graph_of(op("f: x > h"), op("g: h > w", overwrites=[0]), w=PARAMETER)


def test_an_output_is_no_donor():
    graph = graph_of(op("f: x > h"), op("g: h > y", overwrites=[0]), h=OUTPUT)
    check(graph, "compute f x > h; deliver h; compute g h > y")
    with rejected("protected"):
        check(graph, "compute f x > h; deliver h; compute g h! > y")
    with rejected("use_after_free"):
        check(graph, "compute f x > h; compute g h! > y; deliver h")


def test_a_donor_donates_once():
    graph = graph_of(op("f: x > h"), op("g: h > a", overwrites=[0]), op("k: h > b", overwrites=[0]))
    check(graph, "compute f x > h; compute g h > a; compute k h! > b")
    with rejected("use_after_free"):
        check(graph, "compute f x > h; compute g h! > a; compute k h! > b")


def test_a_receiver_is_a_new_value_with_one_donor():
    graph = graph_of(op("f: x > h"), op("g: h > a", overwrites=[0]))
    once = "compute f x > h; recompute f x > h'; compute g h! > a"
    check(graph, f"{once}; recompute g h'! > a'")
    with rejected("made_twice"):
        check(graph, f"{once}; recompute g h'! > a")
    with rejected("wrong_tensor"):
        check(graph, "compute f x > h; compute g h! > h")


def test_a_chain_of_reuses_holds_its_buffer_until_the_last_reader():
    graph = graph_of(
        op("f: x > h"), op("g: h > a", overwrites=[0]), op("k: a > b", overwrites=[0]),
        op("late: x > y"),
    )  # fmt: skip
    chain = "compute f x > h; compute g h! > a; compute k a! > b"
    run = partial(check, graph, offsets={"h": 0, "y": 0})
    assert run(f"{chain}; free b; compute late x > y").peak_bytes == 2 * 36
    with rejected("overlap 'b' 'y'"):
        run(f"{chain}; compute late x > y; free b")


def test_a_receiver_fits_in_its_dead_donor():
    steps = "compute f x > h; compute g x > kept; free h; compute k x > y"
    ops, offsets = (op("f: x > h"), op("g: x > kept"), op("k: x > y")), {"h": 0, "kept": 64, "y": 0}
    check(graph_of(*ops, y={"shape": [16]}), steps, offsets=offsets)
    with rejected("overlap 'kept' 'y'"):
        check(graph_of(*ops, y={"shape": [17]}), steps, offsets=offsets)


def test_a_donor_is_dense():
    def overwrite_through(shape):
        graph = graph_of(
            op("f: x > h"), op("cut: h > row", view=True), op("spread: row > v", view=True),
            op("g: v > y", overwrites=[0]), row={"shape": shape},
        )  # fmt: skip
        steps = "compute f x > h; view cut h > row; view spread row > v; compute g v! > y"
        check(graph, steps, offsets={"h": 0, "v": 0})

    overwrite_through([9])
    with rejected("donor_not_dense"):
        overwrite_through([3])


def test_a_view_keeps_its_base_alive_and_counts_as_its_reader():
    graph = graph_of(
        op("f: x > h"), op("look: h > v", view=True), op("read: v > a"),
        op("g: h > y", overwrites=[0]),
    )  # fmt: skip
    made = "compute f x > h; view look h > v"
    check(graph, f"{made}; compute read v > a; compute g h! > y")
    for ending in ("compute g h > y; free h", "compute g h! > y"):
        with rejected("use_after_free"):
            check(graph, f"{made}; {ending}; compute read v > a")
    with rejected("missing_edge read"):
        check(graph, f"{made}; compute read v > a; compute g h! > y", unordered=(2, 3))


BACKWARD = {"phase": "backward"}
PAIR = graph_of(
    op("f: x > h mask", scope="block"), op("g: h > y", scope="block"),
    op("seed: > dy", **BACKWARD), op("other: > dz", **BACKWARD),
    op("back: dy mask > dh", **BACKWARD), op("again: dh mask > dx", **BACKWARD),
)  # fmt: skip
FORWARD_STEPS = "compute f x > h mask; compute g h > y"
SEEDS = "compute seed > dy; compute other > dz"
KEPT = f"{FORWARD_STEPS} | {SEEDS}; compute back dy mask > dh; compute again dh mask > dx"
REPEATED = KEPT.replace("compute back dy mask", "recompute f x > h' mask'; compute back dy mask'")
REPEATED = REPEATED.replace("dh mask >", "dh mask' >")


def test_an_op_with_several_outputs_is_recomputed_whole():
    check(PAIR, REPEATED)
    with rejected("operand_count"):
        check(PAIR, REPEATED.replace("h' mask'", "mask'"))


def test_an_op_that_changes_its_input_is_not_recomputed():
    def repeat(**traits):
        graph = graph_of(op("f: x mean > y", **traits), mean={"role": "buffer"})
        check(graph, "compute f x mean > y; recompute f x mean > y'")

    repeat()
    with rejected("recompute_impure"):
        repeat(updates=[1])


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ({"random": True}, {"random": True}, "missing_edge effects"),
        ({}, {"updates": [0]}, "missing_edge update"),
        ({"updates": [0]}, {}, "missing_edge update"),
    ],
)
def test_ordering_edges_keep_effects_in_their_planned_order(first, second, problem):
    def run(first, second, **order):
        graph = graph_of(op("f: w > a", **first), op("g: w > b", **second), w=PARAMETER)
        check(graph, "compute f w > a; compute g w > b", **order)

    run(first, second)
    run({}, {}, unordered=(0, 1))
    with rejected(problem):
        run(first, second, unordered=(0, 1))


def test_no_forward_op_depends_on_a_gradient():
    with pytest.raises(InputError, match="which runs later"):
        graph_of(op("seed: > dy", **BACKWARD), op("f: x dy > y"))


@pytest.mark.parametrize(
    ("own", "scopes", "obeys", "breaks"),
    [("never", "always", KEPT, REPEATED), ("always", "never", REPEATED, KEPT)],
    ids=["never", "always"],
)
def test_an_ops_own_mark_beats_its_scopes(own, scopes, obeys, breaks):
    pins = [{"op": "f", "recompute": own}, {"scope": "block", "recompute": scopes}]
    check(PAIR, obeys, pins=pins)
    with rejected("pinned_recompute 'f'" if own == "always" else "recompute_forbidden 'f'"):
        check(PAIR, breaks, pins=pins)


@pytest.mark.parametrize(
    "steps",
    [
        REPEATED.replace(
            "compute again dh mask'", "recompute f x > h'' mask''; compute again dh mask''"
        ),
        KEPT.replace("compute g h", "recompute f x > h' mask'; compute g h'"),
    ],
    ids=["twice", "for a forward reader"],
)
def test_without_deep_recomputation_there_is_one_duplicate_for_backward_readers(steps):
    check(PAIR, REPEATED, deep=False)
    check(PAIR, steps)
    with rejected("recompute_deep"):
        check(PAIR, steps, deep=False)


def test_a_graph_without_a_backward_pass_may_repeat_any_pure_op():
    steps = "compute f x > y; recompute f x > y'; recompute f x > y''"
    check(graph_of(op("f: x > y")), steps, deep=False)
    with rejected("recompute_impure"):
        check(graph_of(op("f: x > y", impure=True)), steps)


def test_a_recompute_waits_for_the_other_inputs_of_its_first_reader():
    check(PAIR, REPEATED, unordered=(2, 3))
    with rejected("missing_edge inputs"):
        check(PAIR, REPEATED, unordered=(2, 4))
