import pytest

from tests.service.running import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Shared, so each test plans a graph of its own."""
    with Server(tmp_path_factory.mktemp("data"), max_body_bytes=2**20) as running:
        yield running
