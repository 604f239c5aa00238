"""An output that appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# What schedulers, time limits and closing terminals send. Ctrl-C is an exception already.
_ENDINGS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Gives the path at which to make the file or folder. It moves to `output` if the block ends without an error."""
    stage = output.with_name(f".{output.name}.{secrets.token_hex(4)}.partial")

    def clear() -> None:
        shutil.rmtree(stage, ignore_errors=True)

    with _before_being_terminated(clear):
        try:
            _remove_leftovers(output, stage)
            stage.mkdir()
            yield stage / output.name
            for path in filter(Path.is_file, stage.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            (stage / output.name).replace(output)
        except OSError as error:
            if error.filename is None or stage.name in str(error.filename):  # the user knows nothing of the stage
                raise OSError(f"Can't write {output}: {error.strerror or error}.") from error
            raise
        finally:
            clear()


def _remove_leftovers(output: Path, stage: Path) -> None:
    """Of a run that SIGKILL or a power cut ended. Renamed first, so that a run still going fails as a whole."""
    for leftover in output.parent.glob(f".{glob.escape(output.name)}.{'[0-9a-f]' * 8}.partial/"):
        if leftover.is_dir():
            shutil.rmtree(leftover.rename(stage))


@contextlib.contextmanager
def _before_being_terminated(action: Callable[[], None]) -> Iterator[None]:
    """The signal still ends the process. One that is ignored, as under nohup, or that has a handler, is left alone."""

    def handle(number: int, frame: object) -> None:
        action()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    may_handle = threading.current_thread() is threading.main_thread()
    taken = [each for each in signal.Signals if each.name in _ENDINGS and signal.getsignal(each) == signal.SIG_DFL]
    for each in taken * may_handle:
        signal.signal(each, handle)
    try:
        yield
    finally:
        for each in taken * may_handle:
            signal.signal(each, signal.SIG_DFL)
