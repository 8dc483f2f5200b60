import pytest


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from tests.runtime.distributed.cluster import Cluster

    cluster = Cluster(tmp_path_factory.mktemp("ranks"))
    yield cluster
    cluster.stop()


@pytest.fixture
def saved(tmp_path):
    """Writes a plan where the ranks can read it."""

    def save(plan):
        plan.save(path := tmp_path / f"{plan.id}.json")
        return str(path)

    return save
