import gc
import importlib.util
import os

import pytest
import torch

ON_DEVICE = "LEANADAM_TEST_DEVICE" in os.environ

if not ON_DEVICE:  # the device tests need nothing but torch, Triton and pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
    settings.load_profile("seeded")

if not ON_DEVICE and importlib.util.find_spec("triton"):
    from support import emulator

    emulator.run_on_cpu_tensors()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # workers that spin on each other's cores take many times as long

# A simulated device can't be unregistered, so those tests get a process of their own.
collect_ignore = [] if ON_DEVICE else ["device"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a third of the usual combinations of options")
    parser.addoption("--full", action="store_true", help="every combination of options, and the huge tensor")
    parser.addoption("--delay-streams", action="store_true", help="in tests/device, hold streams up at random")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    gc.freeze()  # or every collection would walk all that the frameworks have imported


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        from support.cases import all_cases, pairwise

        cases = all_cases() if metafunc.config.getoption("full") else pairwise()
        metafunc.parametrize("case", cases[::3] if metafunc.config.getoption("quick") else cases, ids=str)


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
