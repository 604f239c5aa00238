import copy
import io

import pytest
import torch

import leanadam
from leanadam.formats import FORMATS
from leanadam.weights import WEIGHT_MODES
from support.on_device import MIB, give_gradients_late, params_on, train_late
from support.training import assert_same, params_of, snapshot

CPU = torch.device("cpu")

# These few tensors fill no power of two, which is all that XPU and NPU can pin. And the simulation has no torch_npu.
pytestmark = pytest.mark.filterwarnings("ignore:leanadam could not pin", "ignore:torch_npu's fused")

# Each format meets each placement, and the weight modes and other options go round.
OPTIONS = [
    {
        "state": state,
        "weights": list(WEIGHT_MODES)[index % 5],
        "amsgrad": index % 2 == 0,
        "max_grad_norm": [None, 0.5][index % 3 == 0],
    }
    for index, state in enumerate(FORMATS)
]


def placed(placement, folder, **options):
    extra = {"offload_dir": folder} if placement == "disk" else {}
    return {"placement": placement, "buffer_bytes": MIB, **extra, **options}


def reference_device(placement, device):
    """Where resident state gets the backend that the placement uses."""
    return device if placement == "swap" else CPU


def on_host(optimizer):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), snapshot(optimizer))


@pytest.mark.parametrize("placement", ["swap", "cpu", "disk"])
def test_a_placement_changes_no_bit_of_lions(device, tmp_path, placement):
    options = {"weights": "exact", "backend": "torch" if placement == "swap" else "auto"}
    resident = leanadam.Lion8bit(params_on(reference_device(placement, device)), **options)
    offloaded = leanadam.Lion8bit(params_on(device), **placed(placement, tmp_path, **options))
    assert_same(*(on_host(train_late(each, 3)) for each in (offloaded, resident)))


@pytest.mark.parametrize("placement", ["swap", "cpu", "disk"])
@pytest.mark.parametrize("options", OPTIONS, ids=list(FORMATS))
def test_a_placement_changes_no_bit_and_resumes(device, tmp_path, placement, options):
    if placement == "disk" and "lossless" in options["state"]:
        with pytest.raises(ValueError, match="lossless"):
            train_late(leanadam.AdamW(params_on(device), **placed(placement, tmp_path, **options)), 1)
        return
    if placement != "swap":  # the sum behind the norm is taken on the device
        options = options | {"max_grad_norm": None}
    expected = on_host(
        train_late(leanadam.AdamW(params_on(reference_device(placement, device)), backend="torch", **options), 3)
    )

    backend = "torch" if placement == "swap" else "auto"
    first = train_late(leanadam.AdamW(params_on(device), backend=backend, **placed(placement, tmp_path, **options)), 2)
    second = leanadam.AdamW(params_of(first), backend=backend, **placed(placement, tmp_path, **options))
    second.load_state_dict(snapshot(first))
    assert_same(on_host(train_late(second, 1, first=2)), expected)
    report = second.memory()
    assert report.device_bytes == report.device_buffer_bytes
    assert ("native" in report.tensors[0].backend) == (placement != "swap")


@pytest.mark.parametrize("placement", ["swap", "cpu"])
def test_strided_and_idle_parameters_and_weights_changed_from_outside(device, placement):
    def run(where, **options):
        params = params_on(where)
        params[0] = params[0].detach().t().contiguous().t().requires_grad_()

        def interfere(optimizer, step):
            if step == 1:
                params[2].grad = None
                params[0].detach()[:100].fill_(2.0)

        optimizer = leanadam.AdamWScale(params, state="int8", weights="exact", backend="torch", **options)
        return train_late(optimizer, 3, before_step=interfere)

    optimizer = run(device, placement=placement, buffer_bytes=MIB)
    weights = [on_host(each)["weights"] for each in (optimizer, run(device))]
    torch.testing.assert_close(*weights, **({"rtol": 0, "atol": 0} if placement == "swap" else {}))
    assert params_of(optimizer)[0].stride() == (1, 600)
    assert (weights[0][0][:100] - 2).abs().max() < 0.05


@pytest.mark.parametrize("state", ["fp32", "int8", "lossless"])
@pytest.mark.parametrize("keys", [["exp_avg"], ["exp_avg_sq", "max_exp_avg_sq"], []])
def test_state_keys_pick_what_leaves(device, state, keys):
    options = {"state": state, "amsgrad": True, "backend": "torch"}
    swapped = train_late(leanadam.AdamWSwap(params_on(device), state_keys=keys, buffer_bytes=MIB, **options), 2)
    resident = train_late(leanadam.AdamW(params_on(device), **options), 2)
    assert_same(on_host(swapped), on_host(resident))
    first = swapped.memory().tensors[0]
    assert first.host_bytes / first.state_bytes == pytest.approx(len(keys) / 3, abs=0.04)

    converted = leanadam.AdamWSwap(params_on(device), state_keys=keys, **options | {"state": "fp8"})
    converted.load_state_dict(swapped.state_dict())
    expected, actual = (each.moments(params_of(each)[0])[1].cpu() for each in (resident, converted))
    assert (actual - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize("state", ["int8", "lossless"])
def test_hints_change_no_result(device, state):
    def hint(optimizer, step):
        optimizer.prefetch()
        if step == 2:
            optimizer.evict()
            assert optimizer.memory().device_buffer_bytes == 0
        if step == 3:  # what was prefetched is not what steps
            params_of(optimizer)[0].grad = None
        if step == 4:  # or has been written to since
            saved = optimizer.state_dict()["state"][0]
            saved["exp_avg_int8" if state == "int8" else "exp_avg_middle"].zero_()
        optimizer.prefetch()

    runs = [
        train_late(factory(params_on(device), state=state, seed=5, backend="torch"), 6, before_step=hint)
        for factory in (leanadam.AdamWSwap, leanadam.AdamW)
    ]
    assert_same(*map(on_host, runs))


@pytest.mark.parametrize("factory", [leanadam.AdamWSwap, leanadam.CPUAdam])
def test_trainers_find_no_tensor_to_move_and_copies_go_on_alike(device, factory):
    optimizer = train_late(factory(params_on(device), state="int8"), 1)
    for entry in optimizer.state.values():
        movable = [key for key, value in entry.items() if hasattr(value, "to") or isinstance(value, list | dict)]
        before = torch.get_device_module(device).memory_allocated()
        entry.update({key: entry[key].to(device) for key in movable if key != "step"})
        assert torch.get_device_module(device).memory_allocated() - before <= 512
        entry.update(copy.copy(entry))  # as Lightning rebuilds it
    twin = factory([param.detach().clone().requires_grad_() for param in params_of(optimizer)], state="int8")
    twin.load_state_dict(optimizer.state_dict())
    assert_same(on_host(train_late(twin, 1, 1)), on_host(train_late(optimizer, 1, 1)))


@pytest.mark.parametrize("placement", ["swap", "cpu", "disk"])
@pytest.mark.parametrize("state", ["fp32", "int8", "lossless_bf16"])
def test_device_memory_stays_within_the_budget(device, tmp_path, placement, state):
    if (placement, state) == ("disk", "lossless_bf16"):
        return
    budget, module = 64 * MIB, torch.get_device_module(device)
    params = params_on(device, shapes=[(3000, 4000)])  # 96 MB of fp32 state
    give_gradients_late(params, 0)
    optimizer = leanadam.AdamW(params, state=state, max_grad_norm=1, **placed(placement, tmp_path, buffer_bytes=budget))
    module.synchronize()
    module.reset_peak_memory_stats()
    before, file = module.memory_allocated(), io.BytesIO()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file))
    optimizer.torch_state_dict()
    assert module.max_memory_allocated() - before <= (budget if placement == "swap" else 8 * MIB)
