"""Runs the `pinfold` command in a process of its own, as a user would."""

import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

_MOST_SECONDS = 300
_STREAMS = ("stdin", "stdout", "stderr")
# Importing takes most of a command's time, so each process is forked from one that has done it.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [__name__, "pinfold.api.app", "pinfold.cli.log", "pinfold.cli.pin", "alembic.command"]
)


def pinfold(*arguments, home=None, input="", env=None):
    """With `home`, it starts there, and what it writes by default goes there. `env` replaces all variables."""
    folders = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"), str(home)) if home else {}
    words = ["pinfold", *map(str, arguments)]
    with TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in _STREAMS]
        files[0].write_text(input)
        process = _PROCESSES.Process(target=_run, args=(words, env or os.environ | folders, home or os.getcwd(), files))
        process.start()
        process.join(_MOST_SECONDS)
        process.kill()
        assert process.exitcode is not None, "the command did not end"
        return CompletedProcess(words, process.exitcode, files[1].read_text(), files[2].read_text())


def _run(words, variables, folder, files):
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    os.chdir(folder)
    for descriptor, (name, file) in enumerate(zip(_STREAMS, files, strict=True)):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
    sys.argv = words
    runpy.run_module("pinfold", run_name="__main__")
