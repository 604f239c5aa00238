"""These tests run on the simulated accelerator, or with LEANADAM_TEST_DEVICE=real on the one that torch finds."""

import gc
import os

import pytest
import torch

SIMULATED = os.environ["LEANADAM_TEST_DEVICE"] == "simulated"

if SIMULATED:
    from support.simulated import accelerator
    from support.simulated.streams import TIMELINE


@pytest.fixture(autouse=True)
def device():
    if not SIMULATED:
        if not torch.accelerator.is_available():
            pytest.exit("torch finds no accelerator", returncode=1)
        yield torch.device(torch.accelerator.current_accelerator().type, 0)
        return
    yield torch.device("npu", 0)
    TIMELINE.ignored_site = None
    gc.collect(1)
    TIMELINE.synchronize()
    TIMELINE.log.clear()


@pytest.fixture
def gpu(device):
    """The device, with the Triton kernels. The simulated one runs them in the emulator."""
    if not SIMULATED:
        if device.type != "cuda":
            pytest.skip("needs a GPU")
        yield device
        return
    from support import emulator

    with emulator.simulated_gpu():
        yield device


@pytest.fixture
def simulator(monkeypatch):
    """For what only the simulation can show."""
    if not SIMULATED:
        pytest.skip("needs the simulated accelerator")
    for setting in ("limit", "can_pin"):
        monkeypatch.setattr(accelerator.METER, setting, getattr(accelerator.METER, setting))
    return accelerator
