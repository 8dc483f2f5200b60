import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spares the collector a walk through PyTorch's million objects, again and again."""
    gc.freeze()
    yield
    gc.unfreeze()
