import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from pinfold.store import ids
from tests.support import auditing
from tests.support.postgres import Postgres
from tests.support.rig import ADMIN_KEY, running

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("PINFOLD_")]:
    del os.environ[name]
os.environ["PINFOLD_ADMIN_KEY"] = ADMIN_KEY  # for gateways and commands alike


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


@pytest.fixture
def serve(tmp_path):
    """Starts a rig with the given `backend` and settings, by default on this test's own SQLite file."""
    with ExitStack() as stack:

        def start(database=f"sqlite:///{tmp_path / 'pinfold.db'}", **options):
            return stack.enter_context(running(database, **options))

        yield start


@pytest.fixture(scope="session")
def _shared_rig(tmp_path_factory):
    with running(f"sqlite:///{tmp_path_factory.mktemp('shared') / 'pinfold.db'}") as rig:
        yield rig


@pytest.fixture
def rig(_shared_rig):
    """A gateway with default settings that tests share, so they keep to their own conversations and users."""
    backend = _shared_rig.backend
    script = backend.script
    backend.forget()
    yield _shared_rig
    backend.script = script
    backend.queue.clear()
