"""The `leanadam` command. Each subcommand is a module, with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import re
import sys
from collections.abc import Sequence

import leanadam
from leanadam.cli import convert, info, inspect, plan, run

_COMMANDS = {"run": run, "plan": plan, "info": info, "inspect": inspect, "convert": convert}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("leanadam", description="Memory-efficient Adam optimizers for PyTorch.")
    parser.add_argument("--version", action="version", version=leanadam.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe has an encoding that lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser.parse_args(_with_hyphens(sys.argv[1:] if arguments is None else arguments))
    try:
        _COMMANDS[args.command].run(args)
    except BrokenPipeError:  # as under `| head`
        sys.exit(1)
    except OSError as error:
        sys.exit(f"leanadam: {error.filename}: {error.strerror}." if error.filename else f"leanadam: {error}")
    except (ValueError, MemoryError) as error:
        sys.exit(f"leanadam: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _with_hyphens(arguments: Sequence[str]) -> list[str]:
    """Trainers spell `--batch_size`. `run` has both spellings itself, since its command's flags must not change."""
    if "run" in arguments[:1]:
        return list(arguments)
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments]
