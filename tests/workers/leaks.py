"""A fixture for every test that starts workers."""

import pytest

from tests.workers.watching import children


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = children()
    yield
    assert children() <= before
