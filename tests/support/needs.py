"""What a test does when this machine lacks a program or a model."""

import os
import shutil

import pytest


def missing(reason):
    """Skips on a developer's machine. Fails in CI, where a skip would pass unseen."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name, install):
    """The path of a program on PATH."""
    return shutil.which(name) or missing(f"{name} is not on PATH. Install {install}.")
