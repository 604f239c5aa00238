"""Runs an unmodified script with leanadam's optimizers registered.

python -m leanadam_hf train.py --optim adamw_8bit ...
torchrun --nproc-per-node 2 -m leanadam_hf train.py --optim adamw_8bit ...
python -m leanadam_hf -m package.train ...

To have leanadam run paged_adamw_8bit and bitsandbytes' other names too, use: leanadam run python train.py ...
"""

from __future__ import annotations

import os
import runpy
import sys

from leanadam_hf.registration import EXTENSIONS, extend
from leanadam_run.import_hook import ImportHook


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    # Older launchers put this in front of the script's name.
    leading = [each for each in arguments[:1] if each.startswith(("--local-rank=", "--local_rank="))]
    as_module = arguments[len(leading) :][:1] == ["-m"]
    arguments = arguments[len(leading) + as_module :]
    if not arguments:
        sys.exit(__doc__)
    if not as_module and not os.path.exists(arguments[0]):
        sys.exit(f"leanadam_hf: there is no script {arguments[0]}.")
    sys.argv[:] = [arguments[0], *leading, *arguments[1:]]
    # It waits for the script to import transformers, since the script may first set variables such as HF_HOME.
    ImportHook(dict.fromkeys(EXTENSIONS, extend)).install()
    if as_module:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
