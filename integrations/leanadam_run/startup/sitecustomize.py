"""Python imports this as it starts, since `leanadam run` puts this folder first in PYTHONPATH.

A command may start any Python, with or without leanadam, so this file keeps to syntax that old ones can read.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _WarnOnImport:
    """Stays quiet in a Python that only runs some tool, and has no optimizer."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._modules = {"bitsandbytes.optim", "torchao.optim", "transformers.trainer"}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._modules:
            self._modules.clear()
            print("leanadam:", sys.executable, "keeps its own optimizers:", self._reason, file=sys.stderr)


def _take_over() -> None:
    if "PYTHON_LEANADAM_RUN" not in os.environ:
        reason = "it has the PYTHONPATH of `leanadam run`, but not PYTHON_LEANADAM_RUN. Pass that variable on too."
        sys.meta_path.insert(0, _WarnOnImport(reason))
        return
    try:
        from leanadam_run import take_over
    except ImportError:
        sys.meta_path.insert(0, _WarnOnImport("install this version of leanadam there too."))
    else:
        take_over.install()


def _run_the_hidden_one() -> None:
    """The user's or the distribution's own sitecustomize, which then takes this one's place in `sys.modules`."""
    ours = sys.modules.pop(__name__)
    places = [(index, folder) for index, folder in enumerate(sys.path) if os.path.abspath(folder) == _HERE]
    for index, _ in reversed(places):
        del sys.path[index]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for index, folder in places:  # some programs make their children's PYTHONPATH from `sys.path`
            sys.path.insert(index, folder)


_take_over()
_run_the_hidden_one()
