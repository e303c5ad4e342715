import gc

import pytest


@pytest.fixture(autouse=True)
def _no_garbage():
    """The recorder counts every tensor, model and optimizer in the process, garbage too."""
    gc.collect()


@pytest.fixture
def small_heap():
    """Counts and searches have budgets of time, which the objects of earlier tests would use up."""
    gc.freeze()
    yield
    gc.unfreeze()
