"""Steps that fail part of the way through."""

import contextlib
import itertools
from unittest import mock

import torch

from leanadam.placement import Updater
from support.training import assert_same, snapshot


@contextlib.contextmanager
def failing_launch(after):
    """Launches run out of memory once this many have gone through, on whichever backend the step uses."""
    launches, begin = itertools.count(), Updater.begin

    class Failing:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, name):
            return getattr(self._backend, name)

        def prepare(self, rule, works):
            def launch(works, scalars, stock=self._backend.prepare(rule, works)):  # noqa: B008
                if next(launches) >= after:
                    raise torch.OutOfMemoryError("as the test asked")
                stock(works, scalars)

            return launch

    def begin_failing(updater, scalars):
        undo.enter_context(mock.patch.multiple(updater, backend=Failing(updater.backend), _prepared=None))
        begin(updater, scalars)

    with contextlib.ExitStack() as undo, mock.patch.object(Updater, "begin", begin_failing):
        yield


def assert_each_is_of_one_step(optimizer, before, after):
    """Returns how many parameters have taken the step."""
    found, stepped = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, snapshot(optimizer)), 0
    for number, entry in found["state"].items():
        expected = after if entry["step"] == after["state"][number]["step"] else before
        stepped += expected is after
        assert_same((found["weights"][number], entry), (expected["weights"][number], expected["state"][number]))
    return stepped
