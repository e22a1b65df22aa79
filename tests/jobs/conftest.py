import pytest

from tests.fixtures import cpu_engine
from tests.jobs.files import SMALL


@pytest.fixture(scope="session")
def ids_engine(tiny):
    with cpu_engine(tiny[0], **SMALL) as engine:
        yield engine
