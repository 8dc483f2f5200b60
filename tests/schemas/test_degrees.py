import math
from itertools import product

import pytest

from meshplan.schemas.degrees import Degrees, Roles
from meshplan.schemas.errors import InputError


def test_text_gives_the_degrees_that_it_names() -> None:
    degrees = Degrees.parse(" TP=4, pp = 2,")
    assert degrees == Degrees(tp=4, pp=2) == Degrees.model_validate(str(degrees))
    assert degrees.within_stage() == Degrees(tp=4, cp=1, ep=1, etp=4)


@pytest.mark.parametrize("text", ["dp=2", "tp", "tp=0", "tp=-1", "tp=2,tp=4", "tp=1.5"])
def test_bad_text_is_refused_with_an_example(text: str) -> None:
    with pytest.raises(InputError, match="as in tp=4"):
        Degrees.parse(text)


def test_experts_lie_on_the_devices_of_the_dense_layers() -> None:
    degrees = Degrees(tp=2, ep=64, etp=1)
    assert degrees.mesh(128) == (2, 32, 2)
    assert degrees.roles((2, 32, 2)) == (
        Roles("data", "data"),
        Roles("data", "expert"),
        Roles("tensor", "expert"),
    )


def test_the_axes_of_each_role_multiply_to_its_degree() -> None:
    for tp, cp, ep, etp in product((1, 2, 3, 4, 6), repeat=4):
        if 72 % (tp * cp) or 72 % (ep * etp):
            continue
        degrees = Degrees(tp=tp, cp=cp, ep=ep, etp=etp)
        mesh = degrees.mesh(72)
        axes = list(zip(mesh, degrees.roles(mesh), strict=True))
        found = [
            math.prod(size for size, roles in axes if roles[side] == role)
            for side, role in ((0, "tensor"), (0, "context"), (1, "expert"), (1, "tensor"))
        ]
        assert (found, math.prod(mesh)) == ([tp, cp, ep, etp], 72)


def test_degrees_that_do_not_fit_the_devices_or_the_mesh_are_refused() -> None:
    with pytest.raises(InputError, match="tp x cp is 6"):
        Degrees(tp=2, cp=3).mesh(8)
    with pytest.raises(InputError, match="Use the mesh 2x2"):
        Degrees(tp=2).roles((4,))
