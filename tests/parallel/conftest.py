import pytest

from tests.parallel import work
from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks(4, work)
    yield pool
    pool.stop()
