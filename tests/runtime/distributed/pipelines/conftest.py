import pytest


@pytest.fixture(scope="module", autouse=True)
def own_ranks(ranks):
    """Ranks that have run these tests can stall in a later compiled step, so they are replaced."""
    yield
    ranks.stop()
