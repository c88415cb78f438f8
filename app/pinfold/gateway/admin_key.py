"""The admin key: what the gateway's owner manages it with. It is a setting, or else made once and kept in a file."""

import hmac
import logging
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from pinfold.gateway.settings import SHORTEST_ADMIN_KEY, Settings
from pinfold.store import keys

log = logging.getLogger(__name__)


def key_file() -> Path:
    return platformdirs.user_data_path("pinfold") / "admin.key"


def stored_key() -> str | None:
    with suppress(OSError, ValueError):
        if len(key := key_file().read_text(encoding="ascii").strip()) >= SHORTEST_ADMIN_KEY:
            return key
    return None


def admin_key(settings: Settings) -> str:
    return settings.admin_key.get_secret_value() if settings.admin_key else _made_key()


@cache
def _made_key() -> str:
    """Makes the file if need be. Where it cannot, the key is one that nobody else learns, so management stays shut."""
    path = key_file()
    if not stored_key():
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            # A temporary file is its owner's alone. Of several processes that start at once, one wins the link.
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(f"{keys.new_key()}\n".encode())
                os.link(draft.name, path)
    if not (key := stored_key()):
        log.warning(f"{path} holds no admin key, and cannot be made. To manage the gateway, set PINFOLD_ADMIN_KEY.")
    return key or keys.new_key()


def proof(key: str, challenge: str, fact: object) -> str:
    """Shows that whoever states a fact has the key, without giving it away."""
    return hmac.new(key.encode(), f"proof {challenge} {fact}".encode(errors="replace"), "sha256").hexdigest()
