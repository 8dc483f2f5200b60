import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def plan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def solves(monkeypatch):
    """The requests that reach the solver, which runs in this process."""
    from meshplan.runtime.plans import solved
    from tests.runtime.in_process import solve_in_process

    requests = []

    def counted(graph, request):
        requests.append(request)
        return solve_in_process(graph, request)

    monkeypatch.setattr(solved, "solve_supervised", counted)
    return requests


@pytest.fixture
def without_dynamo():
    """The model's Python runs in every step, which spares a short test seconds of tracing."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(params=["guarded", "deferred"])
def either_way(request):
    if request.param == "deferred":
        request.getfixturevalue("without_dynamo")


@pytest.fixture
def two_threads():
    """As `capture` assumes for the workspace of CPU kernels."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
