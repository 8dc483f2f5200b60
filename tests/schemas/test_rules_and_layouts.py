import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.schemas.layout import Shard, format_layout, parse_layout, parse_placement
from meshplan.schemas.rule import bind, normalise


def test_sizes_come_from_the_shapes():
    rule = bind("(b s) (h d!) -> b s h d", ((6, 20),), ((2, 3, 4, 5),))
    assert rule.sizes == {"b": 2, "s": 3, "h": 4, "d": 5}
    assert rule.never_split == {"d"}


def test_a_stated_size_settles_an_open_product():
    assert bind("(h:4 d) -> (h d)", ((20,),), ((20,),)).sizes == {"h": 4, "d": 5}


def test_unnamed_factors_are_unrelated_and_stay_whole():
    rule = bind("b _ 3 -> b _", ((2, 7, 3),), ((2, 9),))
    assert set(rule.sizes) - rule.never_split == {"b"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a b", "exactly one '->'"),
        ("a b, a -> a b", "lists 2 inputs but the op has 1"),
        ("a -> a b", "gives input 0 1 dims"),
        ("a a -> a b", "uses a factor twice"),
        ("(a b -> a b", "unmatched or nested '('"),
        ("a b? -> a b", "'b?' is not a factor"),
        ("a:4 b -> a:2 b", "two sizes"),
        ("(a c) b -> (a c) b", "are open"),
        ("a b -> b a", "has size 4, but 'b' needs 6"),
        ("(a 3) b -> _ b", "has size 4"),
    ],
)
def test_a_bad_rule_is_explained(text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        bind(text, ((4, 6),), ((4, 6),))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"ab(),_!:02  ", "->"]), max_size=14).map("".join))
def test_any_text_has_one_spelling_and_binds_or_is_refused(text):
    assert normalise(normalise(text)) == normalise(text)
    with contextlib.suppress(ValueError):
        bind(normalise(text), ((4, 0),), ((2,),))


def test_layouts_read_and_write_alike():
    texts, shape = ("R", "P", "S1", "S0:4x8"), (64, 5)
    assert parse_layout(texts, shape) == ("R", "P", Shard(1, 1, 5), Shard(0, 4, 8))
    assert format_layout(parse_layout(texts, shape), shape) == texts


@pytest.mark.parametrize(
    ("text", "words"),
    [("s0", "no placement"), ("S2", "lacks"), ("S0:3x8", "not divide"), ("S0:0x8", "not divide")],
)
def test_a_bad_placement_is_explained(text, words):
    with pytest.raises(ValueError, match=words):
        parse_placement(text, (64, 5))
