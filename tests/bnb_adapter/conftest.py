import bitsandbytes
import pytest

import leanadam_bnb


@pytest.fixture(autouse=True)
def _no_overrides():
    """bitsandbytes' manager applies one optimizer's overrides, by position, to every later one."""
    managers = [library.optim.GlobalOptimManager.get_instance() for library in (bitsandbytes, leanadam_bnb)]
    for manager in managers:
        manager.initialize()
    yield
    for manager in managers:
        manager.initialize()
