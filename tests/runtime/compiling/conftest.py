import pytest


@pytest.fixture(autouse=True)
def quick_builds():
    from tests.runtime.compiling.cases import quickly_built

    with quickly_built():
        yield
