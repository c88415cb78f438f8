import pytest

from pinfold.lab.scripted import ScriptedBackend
from tests.support.rig import running


@pytest.fixture(scope="session")
def _wide_rig(tmp_path_factory):
    with running(f"sqlite:///{tmp_path_factory.mktemp('wide') / 'pinfold.db'}", ScriptedBackend(8192)) as rig:
        yield rig


@pytest.fixture
def wide(_wide_rig):
    """As `rig`, with a window of 8,192 tokens. The backend never has to refuse a prompt."""
    _wide_rig.backend.refused.clear()
    yield _wide_rig
    assert not _wide_rig.backend.refused
