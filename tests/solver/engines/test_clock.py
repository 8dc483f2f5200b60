import pytest

from meshplan.solver.engines.clock import Clock


def test_a_share_counts_the_same_work_and_leaves_its_parent_alone():
    clock = Clock.start(600, work_limit=10)
    clock.charge(2)
    share = clock.share(0.25)
    share.charge(2)
    assert (share.is_up, clock.is_up, clock.left) == (True, False, 6)


def test_the_time_limit_holds_under_a_work_limit():
    clock = Clock.start(600, work_limit=10)
    assert clock.keeping_back(300).left == 10
    assert clock.keeping_back(600).share(0.5).is_up


def test_time_that_was_spent_before_counts():
    assert Clock.start(600, spent_s=500).keeping_back(50).left == pytest.approx(50, abs=10)
