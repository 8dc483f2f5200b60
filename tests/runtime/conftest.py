import pytest

from tests.adapters.heap import frozen_heap  # noqa: F401

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def plan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
