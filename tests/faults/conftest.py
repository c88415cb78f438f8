import pytest

from tests.faults.backend import Backend
from tests.support.postgres import Postgres
from tests.support.process import Process


@pytest.fixture(scope="package")
def cluster():
    """Apart from the cluster of the other tests, since these stop it."""
    with Postgres() as cluster:
        yield cluster


@pytest.fixture(scope="package")
def shared_backend():
    with Backend() as backend:
        yield backend


@pytest.fixture
def backend(shared_backend):
    shared_backend.reset()
    yield shared_backend
    shared_backend.reset()


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/log.db"


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def each_database(request, tmp_path_factory):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db"
    return request.getfixturevalue("cluster").url()


@pytest.fixture(scope="module")
def served(shared_backend, tmp_path_factory):
    """A gateway on SQLite, shared by a module."""
    with Process(shared_backend.url, f"sqlite:///{tmp_path_factory.mktemp('log')}/log.db") as served:
        yield served
