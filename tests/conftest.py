import gc
import os
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import create_engine

from pinfold.store import ids
from pinfold.store.database import upgrade
from tests.support import auditing
from tests.support.postgres import Postgres
from tests.support.rig import ADMIN_KEY, running

_SLOW = ("tests/cli/", "tests/faults/", "tests/lab/", "tests/gateway/test_long_day.py")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("PINFOLD_")]:
    del os.environ[name]
os.environ["PINFOLD_ADMIN_KEY"] = ADMIN_KEY  # for gateways and commands alike


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(_SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Every library is imported by now. Left to itself, the collector would walk them all again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _audit_afterwards(request):
    """Checks presence, attribution and replay in every conversation that the test held."""
    began = ids.now()
    auditing.begin_test()
    yield
    if not request.node.get_closest_marker("spoils_log"):
        # Under `observe` the audit reports what the client dropped, which is no fault of the gateway's.
        assert [finding for finding in auditing.findings_since(began) if finding.code != "client_dropped"] == []


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """An empty database's URL. A test that asks for it runs once on each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").url()
    return f"sqlite:///{tmp_path / 'pinfold.db'}"


@pytest.fixture(scope="session")
def _migrated_file(tmp_path_factory):
    """An SQLite file with empty tables. A copy of it spares each test the migrations."""
    path = tmp_path_factory.mktemp("migrated") / "pinfold.db"
    engine = create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        upgrade(connection)
    engine.dispose()
    path.chmod(0o600)
    return path


@pytest.fixture
def serve(tmp_path, _migrated_file):
    """Starts a rig with the given `backend` and settings, by default on this test's own SQLite file."""
    own_file = tmp_path / "pinfold.db"
    with ExitStack() as stack:

        def start(database=None, **options):
            if database is None and not own_file.exists():
                shutil.copy(_migrated_file, own_file)
            return stack.enter_context(running(database or f"sqlite:///{own_file}", **options))

        yield start


@pytest.fixture(scope="session")
def _shared_rig(tmp_path_factory):
    with running(f"sqlite:///{tmp_path_factory.mktemp('shared') / 'pinfold.db'}") as rig:
        yield rig


@pytest.fixture
def rig(_shared_rig):
    """A gateway with default settings that tests share, so they keep to their own conversations and users."""
    backend = _shared_rig.backend
    script, note = backend.script, backend.note
    backend.forget()
    yield _shared_rig
    backend.script, backend.note = script, note
    backend.queue.clear()
