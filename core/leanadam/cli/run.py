"""Run a command with leanadam in place of bitsandbytes' and torchao's optimizers, in it and in its child processes."""

from __future__ import annotations

import argparse
import os
from typing import Any, Literal, get_args, get_origin, get_type_hints

from leanadam.config import AdamWConfig
from leanadam.options.table import OPTIONS

# The rate, the betas and the rest of the maths stay the script's.
_OPTIONS = [OPTIONS[name] for name in AdamWConfig.options() if OPTIONS[name].scope != "rule"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # argparse would also try to complete the command's own flags
    parser.usage = "leanadam run [OPTION ...] COMMAND ..."
    parser.epilog = "Options come before the command, and override what the script asks for."
    hints = get_type_hints(AdamWConfig)
    for option in _OPTIONS:
        flags = dict.fromkeys([f"--{option.name.replace('_', '-')}", f"--{option.name}"])
        hint = hints[option.name]
        values = "|".join(get_args(hint)) if get_origin(hint) is Literal else "VALUE"
        kind: dict[str, Any] = {"action": "store_true"} if hint is bool else {"metavar": values}
        parser.add_argument(*flags, default=argparse.SUPPRESS, help=option.help.replace("%", "%%"), **kind)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py")


def run(args: argparse.Namespace) -> None:
    from leanadam_run.launcher import launch

    command = args.words[args.words[:1] == ["--"] :]
    if not command:
        raise ValueError("run needs a command, as in: leanadam run --state int4 python train.py")
    if "monitor" in args and command[0].lower() in ("true", "false"):  # both are also programs, which end at once
        raise ValueError(f"--monitor takes no value: drop '{command[0]}'.")
    given = {option.name: getattr(args, option.name) for option in _OPTIONS if option.name in args}
    config = AdamWConfig.parse(given)
    options = {name: getattr(config, name) for name in given}
    if config.offload_dir:  # the command may change its folder
        options["offload_dir"] = os.path.abspath(os.path.expanduser(config.offload_dir))
    launch(command, options)
