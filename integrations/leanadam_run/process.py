"""Runs a child as if it were this process: it gets each signal once, and its end is ours."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import NoReturn

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")

# Ctrl-C, `kill -- -GROUP` and schedulers signal the child too, and `kill PID` doesn't, but a signal doesn't say which
# it was. So an idle process beside the child keeps its signals blocked, and says whether it has the same one.
# It also ends the child if the launcher is killed outright.
_WITNESS = """
import os, signal, sys
while asked := os.read(0, 1):
    os.write(1, b"y" if asked[0] in signal.sigpending() and signal.sigwait(asked) else b"n")
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""
_SPREADING_SECONDS = 0.1
"""For a sender that goes through a job's processes one by one."""


def run(program: str, command: list[str], environment: dict[str, str]) -> int:
    """Returns the child's status, as `subprocess` gives it. This process must have one thread."""
    if sys.platform == "win32":
        for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends them to the child itself
            signal.signal(number, lambda *_: None)
        return subprocess.call([program, *command[1:]], env=environment)

    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that is ignored, even while it is blocked
    awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in _PASSED_ON)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = subprocess.Popen(
        command,
        executable=program,
        env=environment,
        close_fds=False,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    )
    # With the command among its arguments, a `pkill -f` that finds the child finds the witness too.
    arguments = [sys.executable, "-IS", "-c", _WITNESS, str(child.pid), *command]
    witness = subprocess.Popen(
        arguments, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    while child.poll() is None:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD and not _has_reached(child, witness, number):
            child.send_signal(number)
    witness.kill()
    witness.communicate()
    return child.returncode


def end_with(status: int) -> NoReturn:
    if sys.platform == "win32":
        sys.exit(status - 2**32 * (status >= 2**31))  # exit() takes a signed number
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the child's core dump
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # a container's first process outlives its own signal


def _has_reached(child: subprocess.Popen[bytes], witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin
    assert witness.stdout
    time.sleep(_SPREADING_SECONDS)
    with contextlib.suppress(OSError):  # either may have ended
        witness.stdin.write(bytes([number]))
        if witness.stdout.read(1) == b"y":
            if number in signal.sigpending():  # a repeat in the meantime, which the witness has counted as one with it
                signal.sigwait([number])
            return os.getpgid(child.pid) == os.getpgrp()
    return False
