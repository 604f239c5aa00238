"""Engines that would move offloaded state, or that want all of it on one device."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import leanadam
from support.on_device import params_on, train_late
from support.training import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")


def test_a_full_state_dict_loads_into_state_that_is_on_two_devices(device):
    model = torch.nn.ParameterList(map(torch.nn.Parameter, params_on(device, shapes=[(128, 256)])))
    saver, loader = (leanadam.AdamW(model.parameters(), placement="swap", state_keys=["exp_avg_sq"]) for _ in range(2))
    train_late(saver, 2)
    saver.zero_grad()
    saved = get_optimizer_state_dict(model, saver, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    set_optimizer_state_dict(model, loader, saved, options=StateDictOptions(full_state_dict=True))
    assert_same(snapshot(loader)["state"], snapshot(saver)["state"])


@pytest.mark.parametrize("options", [{"placement": "cpu"}, {"placement": "swap", "state": "lossless"}], ids=str)
def test_accelerates_prepare_uploads_no_offloaded_state(device, simulator, monkeypatch, options):
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    monkeypatch.setitem(vars(Accelerator(cpu=True).state), "device", device)
    optimizer = leanadam.AdamW(params_on(device, shapes=[(128, 256)]), cpu_threads=1, **options)
    train_late(optimizer, 1)
    saved = snapshot(optimizer)
    before = simulator.METER.peak = simulator.METER.allocated
    prepared = AcceleratedOptimizer(optimizer)
    assert simulator.METER.peak == before
    assert_same(snapshot(prepared), saved)
