"""Runs the command in an environment that has it take optimizers over, and ends as the command ends."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from leanadam_run import environment, process

_NOTHING = (
    "no optimizer was taken over. leanadam runs in place of the Adam, AdamW and Lion of bitsandbytes and torchao, and "
    "of HF's names for them, such as --optim paged_adamw_8bit. It can't reach a Python that starts with -I, -E or -S, "
    "or after PYTHONPATH has been replaced."
)
_NO_BITSANDBYTES = " A script that imports bitsandbytes itself still needs it: pip install bitsandbytes"


def launch(command: list[str], options: dict[str, Any]) -> NoReturn:
    """`options` are keywords for every optimizer that is taken over, and have been checked."""
    program = _find(command[0])
    if "torch" in sys.modules and sys.platform != "win32":  # or it would hold torch's memory for the whole run
        os.execv(sys.executable, [sys.executable, __file__, json.dumps(options), *command])
    if flag := _isolating_flag(command):
        _say(f"with {flag}, Python skips leanadam's start-up hook, so this process keeps its own optimizers.")
    with tempfile.TemporaryDirectory(prefix="leanadam-run-") as folder:
        mark = Path(folder, "taken-over")
        try:
            status = process.run(program, command, environment.for_command(options, mark))
        except OSError as error:
            _say(f"can't run {command[0]}: {error.strerror}.{_hint(command[0])}")
            sys.exit(126)
        if not mark.exists() and not environment.is_under_run():  # an outer launcher speaks for the whole tree
            _say(_NOTHING if importlib.util.find_spec("bitsandbytes") else _NOTHING + _NO_BITSANDBYTES)
    process.end_with(status)


def _find(name: str) -> str:
    """The statuses are a shell's."""
    if program := shutil.which(name):
        return program
    _say(f"{name} is not a program." + _hint(name) if os.path.exists(name) else f"there is no command {name!r}.")
    sys.exit(126 if os.path.exists(name) else 127)


def _hint(name: str) -> str:
    interpreter = {".py": "python", ".sh": "bash"}.get(Path(name).suffix)
    return f" Write: leanadam run {interpreter} {name}" if interpreter else ""


def _isolating_flag(command: list[str]) -> str | None:
    for word in command[1:] if Path(command[0]).name.startswith("python") else ():
        if not re.fullmatch(r"-[bBdEiIOPqsSuv]+", word):
            break
        if {*word} & {*"EIS"}:
            return word
    return None


def _say(text: str) -> None:
    if sys.stderr:
        try:
            print(f"leanadam: {text}", file=sys.stderr, flush=True)
        except OSError:  # the terminal or the pipe has closed, which must not change the exit status
            sys.stderr = None


if __name__ == "__main__":
    launch(sys.argv[2:], json.loads(sys.argv[1]))
