"""Runs the `pinfold` command as a user would."""

import os
import subprocess
import sys


def pinfold(*arguments, home=None, input=""):
    """With `home`, whatever it writes by default goes there."""
    folders = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"), str(home)) if home else {}
    command = [sys.executable, "-m", "pinfold", *map(str, arguments)]
    return subprocess.run(
        command, input=input, capture_output=True, text=True, env=os.environ | folders, cwd=home, timeout=300
    )
