import gc

import pytest


@pytest.fixture(autouse=True)
def _no_garbage():
    """The recorder counts every tensor, model and optimizer in the process, garbage too."""
    gc.collect()
