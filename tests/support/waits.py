"""Counts the host's waits for the device, on the simulated one or on a GPU."""

import contextlib
import os
import warnings
from unittest import mock

import torch

SIMULATED = os.environ["LEANADAM_TEST_DEVICE"] == "simulated"

if SIMULATED:
    from support.simulated.streams import TIMELINE


@contextlib.contextmanager
def counting_waits():
    """Gives a list with an item for each."""
    if SIMULATED:
        with mock.patch.object(TIMELINE, "finish", wraps=TIMELINE.finish) as finish:
            yield finish.call_args_list
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")
