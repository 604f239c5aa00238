"""What only the simulated accelerator can show: orders of operations, bytes on the link, and failures on demand."""

import functools
import gc
import re
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import leanadam
from leanadam import backends
from leanadam.placement import host_memory
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.simulated.streams import TIMELINE
from support.training import ROOT, assert_same, params_of, snapshot

pytestmark = [pytest.mark.usefixtures("simulator"), pytest.mark.filterwarnings("ignore:torch_npu's fused")]

WAITS = [
    f"{path.name}:{number}"
    for path in sorted((ROOT / "core/leanadam/placement").glob("*.py"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"(?<!def )\b(host_)?wait_for\(", line)
]


SCENARIOS = {
    "device": {},
    "swap": {"placement": "swap"},
    "cpu": {"placement": "cpu"},
    "offload": {"gradients": "offload"},
    "release": {"placement": "swap", "gradients": "release"},
}
SHARES = {"offload": (0.5, 0.25, 0.25), "release": (1.0,)}  # of a gradient, in each backward pass


def scenario(device, name, seed):
    TIMELINE.random.seed(seed)
    options = SCENARIOS[name] | ({} if name == "device" else {"buffer_bytes": MIB})
    optimizer = leanadam.AdamW(
        params_on(device, shapes=[(300, 301)] * 2), weights="nearest", backend="torch", **options
    )
    backward = functools.partial(through_backward, SHARES[name]) if name in SHARES else None
    return snapshot(train_late(optimizer, 3, before_step=backward))  # buffers grow during the first two


def through_backward(shares, optimizer, step):
    """And then the host waits for the compute stream alone, as it does to log a loss."""
    params = params_of(optimizer)
    grads = [param.grad for param in params]
    for param in params:
        param.grad = None
    for share in shares:
        torch.autograd.backward(params, [grad * share for grad in grads])
    params[0].detach().cpu()


@functools.cache
def resident_run(device):
    return scenario(device, "device", 0)


def goes_wrong(device, name, seed):
    try:
        assert_same(scenario(device, name, seed), resident_run(device))
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize("name", list(SCENARIOS)[1:])
def test_every_order_that_the_waits_allow_gives_the_same_bits(device, request, name):
    assert not any(goes_wrong(device, name, seed) for seed in range(16 if request.config.getoption("full") else 3))


@pytest.mark.parametrize("site", WAITS)
def test_removing_any_one_wait_breaks_a_run(device, site):
    resident_run(device)
    TIMELINE.ignored_site = site
    names = {"sums": ["offload"], "host": ["cpu"]}.get(site[:4], ["swap", "offload", "cpu"])
    assert any(goes_wrong(device, name, seed) for seed in range(8) for name in names)


def loads_of(operations, kind, per_load):
    chosen = [each for each in operations if each.kind == kind]
    return [chosen[start : start + per_load] for start in range(0, len(chosen), per_load)]


def waits_for(later, earlier):
    return later.after.get(earlier.stream, 0) > earlier.number


def one_step(optimizer):
    """The operations of a step after the first."""
    give_gradients_late(params_of(train_late(optimizer, 1)), 1)
    TIMELINE.log.clear()
    optimizer.step()
    return list(TIMELINE.log)


def test_a_swapped_tiles_upload_waits_for_neither_the_previous_update_nor_its_download(device):
    log = one_step(leanadam.AdamWSwap(params_on(device, shapes=[(800, 301)]), buffer_bytes=MIB, backend="torch"))
    uploads, downloads = loads_of(log, "upload", 2), loads_of(log, "download", 2)
    computes = [each for each in log if each.kind == "compute"]
    updates = [next(each for each in computes if waits_for(each, load[-1])) for load in uploads]  # each one's start
    assert len(uploads) == len(downloads) > 6
    assert len({uploads[0][0].stream, updates[0].stream, downloads[0][0].stream}) == 3
    for number in range(1, len(uploads)):
        assert not waits_for(uploads[number][-1], updates[number - 1])
        assert not waits_for(uploads[number][-1], downloads[number - 1][0])
        assert not waits_for(updates[number], downloads[number - 1][0])


def test_under_cpu_a_tile_comes_over_before_the_previous_one_is_updated_or_sent_back(device, monkeypatch):
    prepare = backends.NativeBackend.prepare

    def logged(*arguments):
        TIMELINE.log.append(types.SimpleNamespace(kind="update"))
        return prepare(*arguments)

    monkeypatch.setattr(backends.NativeBackend, "prepare", logged)
    log = one_step(leanadam.CPUAdam(params_on(device, shapes=[(2000, 301)]), buffer_bytes=MIB))
    fetches, updates, returns = loads_of(log, "download", 2), loads_of(log, "update", 1), loads_of(log, "upload", 1)
    places = {id(each): place for place, each in enumerate(log)}
    assert len(fetches) == len(updates) == len(returns) > 6
    for number in range(1, len(fetches)):
        assert places[id(fetches[number][-1])] < places[id(updates[number - 1][0])]
        assert not waits_for(fetches[number][-1], returns[number - 1][0])
        assert not waits_for(returns[number - 1][0], fetches[number][0])


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"placement": "swap", "state": "int8"}, 4, 4.2), ({"placement": "swap"}, 16, 16), ({"placement": "cpu"}, 6, 6)],
    ids=str,
)
def test_bytes_over_the_link(device, simulator, options, least, most):
    optimizer = train_late(leanadam.AdamW(params_on(device, shapes=[(512, 768)]), buffer_bytes=MIB, **options), 1)
    give_gradients_late(params_of(optimizer), 1)
    before = simulator.METER.uploaded + simulator.METER.downloaded
    optimizer.prefetch()  # whose bytes must not be sent again
    optimizer.step()
    assert least <= (simulator.METER.uploaded + simulator.METER.downloaded - before) / (512 * 768) <= most


def test_a_prefetch_starts_the_copies(device):
    optimizer = train_late(leanadam.AdamWSwap(params_on(device)), 1)
    optimizer.evict()
    TIMELINE.log.clear()
    optimizer.prefetch()
    assert "upload" in {each.kind for each in TIMELINE.log}
    assert optimizer.memory().device_bytes > 0


def test_the_budget_is_capped_by_a_share_of_free_memory(device, simulator):
    params = params_on(device, shapes=[(2000, 3000)])
    give_gradients_late(params, 0)
    simulator.METER.limit = simulator.METER.allocated + 40 * MIB  # less than the state
    optimizer = leanadam.AdamWSwap(params, mem_fraction_static=0.5)
    optimizer.step()
    assert 0 < optimizer.memory().device_bytes <= 20 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        leanadam.AdamW(params).step()


@pytest.fixture(params=["allocator", "in place"])
def pinning(request, simulator, monkeypatch):
    host_memory._warn_once.cache_clear()
    if request.param == "allocator":
        monkeypatch.delattr(simulator.MODULE, "cudart")


def test_tensors_that_fill_no_power_of_two_stay_unpinned(device, simulator, monkeypatch):
    host_memory._warn_once.cache_clear()
    monkeypatch.delattr(simulator.MODULE, "cudart")
    with pytest.warns(RuntimeWarning, match="waste over 5%"):
        optimizer = train_late(leanadam.AdamWSwap(params_on(device, shapes=[(1100, 256)])), 1)
    assert not simulator.is_pinned(optimizer.state_dict()["state"][0]["exp_avg"])


@pytest.mark.usefixtures("pinning")
@pytest.mark.parametrize("state", ["fp32", "int8"])
def test_all_swapped_state_is_pinned_with_little_waste_and_let_go(device, simulator, state):
    gc.collect()
    before = sum(simulator.METER.pinned.values())
    shapes = [(1030, 256), *[(260, 256), (256, 770), (256,)] * 16]  # each just over a power of two
    optimizer = train_late(leanadam.AdamWSwap(params_on(device, shapes=shapes), state=state), 1)
    tensors = [
        each
        for entry in optimizer.state_dict()["state"].values()
        for each in entry.values()
        if getattr(each, "ndim", 0)
    ]
    assert all(map(simulator.is_pinned, tensors))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors)
    assert sum(simulator.METER.pinned.values()) - before <= 1.05 * sum(each.nbytes for each in tensors)
    del optimizer, tensors
    gc.collect()
    assert sum(simulator.METER.pinned.values()) == before


def test_state_is_registered_in_regions_and_only_a_tensor_too_large_stays_unpinned(device, simulator, monkeypatch):
    host_memory._warn_once.cache_clear()
    monkeypatch.setattr(host_memory, "_REGION_BYTES", MIB // 4)
    simulator.METER.largest_registration = MIB // 2
    shapes = [(200, 1024), (100, 1024), *[(20, 1024)] * 9]  # too large; a region of its own; three to a region
    gc.collect()
    before = len(simulator.METER.pinned)
    with pytest.warns(RuntimeWarning, match="could not pin.*cudaHostRegister"):
        optimizer = train_late(leanadam.AdamWSwap(params_on(device, shapes=shapes), weights="nearest"), 2)
    entries = optimizer.state_dict()["state"].values()
    pinned = [[simulator.is_pinned(entry[key]) for key in ("exp_avg", "exp_avg_sq")] for entry in entries]
    assert pinned == [[False, False]] + [[True, True]] * 10
    assert len(simulator.METER.pinned) - before == 2 + 6
    resident = train_late(leanadam.AdamW(params_on(device, shapes=shapes), weights="nearest"), 2)
    assert_same(snapshot(optimizer)["weights"], snapshot(resident)["weights"])


@pytest.mark.usefixtures("pinning")
@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_failed_pinning_warns_once_and_goes_on(device, simulator, placement):
    resident_run(device)
    simulator.METER.can_pin = False
    with pytest.warns(RuntimeWarning, match="could not pin") as warned:
        assert not goes_wrong(device, placement, 0)
    assert sum("could not pin" in str(each.message) for each in warned) == 1


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_a_device_with_no_streams_copies_synchronously(device, simulator, monkeypatch, placement):
    resident_run(device)
    for name in ("Stream", "stream", "current_stream", "mem_get_info"):
        monkeypatch.delattr(simulator.MODULE, name)
    assert not goes_wrong(device, placement, 0)


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_a_sharded_checkpoint_of_offloaded_state_stays_on_the_host(device, simulator, placement):
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "npu")
        (part,) = params_on(device, shapes=[(300, 256)])
        give_gradients_late([part], 0)
        param, grad = (DTensor.from_local(each.detach(), mesh, [Shard(0)]) for each in (part, part.grad))
        param.requires_grad_().grad = grad
        optimizer = leanadam.AdamW8bit([param], placement=placement)
        optimizer.step()
        before = simulator.METER.uploaded
        checkpoint = optimizer.state_dict()
        optimizer.load_state_dict(checkpoint)
        scales = checkpoint["state"][0]["scales"]
        assert (scales.shape, scales.to_local().device.type) == ((600, 1, 2), "cpu")
        assert simulator.METER.uploaded == before
    finally:
        dist.destroy_process_group()
