"""The entry point of the `leanadam` command. Importing the core imports torch, which a plain `run` has no use for."""

from __future__ import annotations

import sys


def main() -> None:
    match sys.argv[1:]:
        case ["run", program, *arguments] if not program.startswith("-"):
            from leanadam_run.launcher import launch

            launch([program, *arguments], {})
        case _:
            from leanadam import cli

            cli.main()
