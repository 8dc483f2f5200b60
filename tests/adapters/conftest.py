import pytest

from tests.adapters.heap import frozen_heap  # noqa: F401

pytest.importorskip("torch")
