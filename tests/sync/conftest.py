from contextlib import closing

import pytest

from harness.postgres import postgres
from tests.sync.projects import Shop


@pytest.fixture
def orders(folder):
    with closing(Shop(folder)) as shop:
        yield shop


@pytest.fixture(scope="session")
def server():
    with postgres() as (url, _):
        yield url
