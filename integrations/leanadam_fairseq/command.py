"""The `leanadam-fairseq` command."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import site
import sys
import sysconfig
from pathlib import Path

_FAIRSEQ_COMMANDS = ("train", "hydra-train", "preprocess", "generate", "validate", "interactive", "eval-lm", "score")
_HOOK_FILE = "leanadam_fairseq.pth"
# It outlives an uninstall, and must then do nothing.
_HOOK = "import importlib.util; importlib.util.find_spec('leanadam_fairseq') and __import__('leanadam_fairseq')\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        "leanadam-fairseq",
        description="Runs one of fairseq's commands with leanadam's optimizers, on current Python and torch.",
        epilog="`enable` makes the stock commands, such as fairseq-train, do the same in this environment. "
        "`disable` undoes it.",
    )
    parser.add_argument("command", choices=(*_FAIRSEQ_COMMANDS, "enable", "disable"))
    parser.add_argument("arguments", nargs="*", metavar="ARGS", help="for fairseq's command; try --help after it")
    command, arguments = parser.parse_args(sys.argv[1:2]).command, sys.argv[2:]
    if command in _FAIRSEQ_COMMANDS:
        _run(command, arguments)
        return
    if arguments:
        parser.parse_args()  # for --help
        parser.error(f"{command} takes no arguments")
    try:
        print(_enable() if command == "enable" else _disable())
    except OSError as error:
        sys.exit(f"Can't change {error.filename}: {error.strerror}. `leanadam-fairseq train` needs no such change.")


def _run(command: str, arguments: list[str]) -> None:
    if missing := [name for name in ("fairseq", "hydra", "omegaconf") if not importlib.util.find_spec(name)]:
        sys.exit(
            f"{', '.join(missing)} can't be found. Install leanadam's 'fairseq' extra, and then fairseq itself "
            "with `pip install --no-deps fairseq==0.12.2`."
        )
    sys.argv[1:] = arguments
    importlib.import_module(f"fairseq_cli.{command.replace('-', '_')}").cli_main()


def _hook_file() -> Path:
    installed_for_user = site.ENABLE_USER_SITE and Path(__file__).is_relative_to(site.getusersitepackages())
    return Path(site.getusersitepackages() if installed_for_user else sysconfig.get_path("purelib")) / _HOOK_FILE


def _enable() -> str:
    _hook_file().write_text(_HOOK, encoding="utf-8")
    return f"fairseq's own commands now have leanadam's optimizers, through {_hook_file()}."


def _disable() -> str:
    if not _hook_file().exists():
        return "It was not enabled in this environment."
    _hook_file().unlink()
    return f"Removed {_hook_file()}."
