"""What a test does when this machine lacks a program or a model."""

import os
import shutil

import pytest

from pinfold.backends.tokens import counter


def missing(reason):
    """Skips on a developer's machine. Fails in CI, where a skip would pass unseen."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name, install):
    """The path of a program on PATH."""
    return shutil.which(name) or missing(f"{name} is not on PATH. Install {install}.")


def vocabulary():
    """tiktoken's encoding. The tests must pass without it, so CI misses it only where it has supplied a copy."""
    counter().settle()
    if not counter().encoding:
        (missing if "TIKTOKEN_CACHE_DIR" in os.environ else pytest.skip)("tiktoken's vocabulary is out of reach.")
    return counter().encoding
