"""These tests run on the simulated accelerator, or with LEANADAM_TEST_DEVICE=real on the one that torch finds."""

import gc
import os
import random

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


@pytest.fixture(autouse=True)
def delays(request, device, monkeypatch):
    """Tiny copies end so soon that a missing wait would not show on real hardware, unless the streams are held up."""
    if not request.config.getoption("delay_streams"):
        return
    module, generator = torch.get_device_module(device), random.Random(request.node.name)
    on_stream, wait_event = module.stream, module.Stream.wait_event

    def hold_up(stream):
        with on_stream(stream):
            module._sleep(generator.choice([1, 10**6, 10**7]))  # cycles: up to about 5 ms
        return stream

    monkeypatch.setattr(module, "stream", lambda stream: on_stream(hold_up(stream)))
    monkeypatch.setattr(module.Stream, "wait_event", lambda self, event: (wait_event(self, event), hold_up(self)))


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
    for setting in ("limit", "can_pin", "is_strict", "largest_registration"):
        monkeypatch.setattr(accelerator.METER, setting, getattr(accelerator.METER, setting))
    return accelerator
