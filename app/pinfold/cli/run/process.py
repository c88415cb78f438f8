"""Runs the client as if the shell had started it: the terminal, the signals and the exit status are its own."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import typer

from pinfold.cli.options import fail

_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_PR_SET_PDEATHSIG = 1


def run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns the exit status, or the negative number of the signal that ended the client."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if not child:
            early.append(number)
        # The terminal has signalled the client already, and many agents quit at a second Ctrl-C.
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _has_the_terminal()):
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays so for the client.
    handlers = {n: signal.signal(n, pass_on) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        child = _start(command, env)
        for number in early:
            pass_on(number, None)
        return _wait(child)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def exit_as(status: int) -> NoReturn:
    """Ends by the same signal as the client did, since a shell stops its script only for a command that did."""
    if status < 0 and -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    if status < 0:
        signal.raise_signal(-status)
    raise typer.Exit(status)


def _start(command: Sequence[str], env: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, env=env, close_fds=False, preexec_fn=_end_with_parent())
    except OSError as error:
        fail(f"{command[0]} cannot be run: {error.strerror}.")


def _wait(child: "subprocess.Popen[bytes]") -> int:
    """Waits for the client. When an agent stops itself at Ctrl-Z this process stops too, so that the shell sees it."""
    if sys.platform == "win32":
        return child.wait()
    own_handler = signal.signal(signal.SIGTSTP, lambda *_: os.kill(child.pid, signal.SIGTSTP))
    try:
        while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
            if _has_the_terminal():
                signal.raise_signal(signal.SIGSTOP)
                os.kill(child.pid, signal.SIGCONT)
    finally:
        signal.signal(signal.SIGTSTP, own_handler)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode


def _has_the_terminal() -> bool:
    """Whether this process, and so the client, is in its terminal's foreground."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _end_with_parent() -> Callable[[], object] | None:
    """On Linux, has the kernel end the client if this process is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
