"""The markers `limit_tensor_memory` and `no_tensor_leaks`.

Pytest loads this module in every run, so all else waits for the first test that has a marker.
"""

import pytest

LIMIT, NO_LEAKS = "limit_tensor_memory", "no_tensor_leaks"


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        f"{LIMIT}(size, device=None): fail if the tensors that the test makes exceed this at once",
        f"{NO_LEAKS}: fail if the test's tensors grow from step to step, or outlive it",
    ):
        config.addinivalue_line("markers", line)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(LIMIT) or item.get_closest_marker(NO_LEAKS):
        item.config.pluginmanager.import_plugin(f"{__name__}.guard")
