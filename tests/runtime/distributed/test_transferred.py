"""A plan that was carried over to other shapes runs, and gives eager's gradients."""

import pytest

import meshplan
from meshplan.simulator.transfer import transfer
from tests.runtime.distributed.models import assert_same_gradients, batch, build, loss_of, planned
from tests.runtime.distributed.plans import random_plans


def one_pass(path, name, rows):
    model, eager = planned(path, name), build(name)
    for own in (model, eager):
        loss_of(own(**batch(name, rows=rows))).backward()
    assert_same_gradients(model, eager)


@pytest.mark.filterwarnings("ignore:The model returns no loss")
@pytest.mark.parametrize(("name", "rows"), [("tied", 5), ("pictures", 1)])
def test_random_layouts_hold_for_other_rows(ranks, saved, name, rows):
    old, new = (meshplan.capture(build(name), (), batch(name, rows=n)) for n in (10, rows))
    for plan in random_plans(old, (2, 2), range(2)):
        ranks.run(one_pass, saved(transfer(plan, new)), name, rows)
