"""`leanadam run`, through the installed command."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
LEANADAM_RUN = (str(BIN / "leanadam"), "run")


def launch(*words, status=0, **options):
    """Keywords in capitals are variables, and the others go to `subprocess.run`."""
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    variables |= {key: options.pop(key) for key in list(options) if key.isupper()}
    command = [*LEANADAM_RUN, *map(str, words)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result
