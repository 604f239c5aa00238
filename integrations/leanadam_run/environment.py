"""How the launcher and the processes under it talk: options go down in a variable, and a file comes back."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

# DeepSpeed's launcher sends other nodes the variables named PYTHON*, through a shell: hence the name, and `quote`.
VARIABLE = "PYTHON_LEANADAM_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


def for_command(options: dict[str, Any], mark: Path) -> dict[str, str]:
    """This process's environment, such that each Python under it applies `options`, and creates `mark` if it does."""
    outer = _read()
    message = {"options": outer["options"] | options, "marks": [*outer["marks"], str(mark)]}
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return os.environ | {
        VARIABLE: quote(json.dumps(message)),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(folder for folder in folders if folder != _STARTUP)]),
    }


def is_under_run() -> bool:
    return VARIABLE in os.environ


def options() -> dict[str, Any]:
    """Those that were given before the command."""
    return dict(_read()["options"])


def report_take_over() -> None:
    for mark in _read()["marks"]:
        with contextlib.suppress(OSError):  # on another node, or after the launcher has ended
            Path(mark).touch()


def _read() -> Any:
    return json.loads(unquote(os.environ[VARIABLE])) if is_under_run() else {"options": {}, "marks": []}
