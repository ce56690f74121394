import pytest


@pytest.fixture(autouse=True)
def threaded(two_threads):
    """A race between threads would not show on one."""
