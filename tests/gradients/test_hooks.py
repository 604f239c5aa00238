"""The hooks are on the parameters that the optimizer has now, from the first backward pass, and keep nothing alive."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

import leanadam
from support.networks import make_network

pytestmark = pytest.mark.parametrize("gradients", ["offload", "release"])


def kept(model, *optimizers):
    """Whether a backward pass leaves each gradient in the parameter's memory."""
    model(torch.ones(64)).sum().backward()
    answers = [type(param.grad) is torch.Tensor for param in model.parameters()]
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    return answers


def test_they_follow_unfreezing_and_new_groups(gradients):
    model = make_network()
    model[0].requires_grad_(False)
    optimizer = leanadam.AdamW(model[:2].parameters(), gradients=gradients)
    model.requires_grad_(True)
    assert kept(model, optimizer) == [False, False, False, False, True, True]
    optimizer.add_param_group({"params": list(model[3].parameters())})
    assert not any(kept(model, optimizer))


def replace_lists(optimizer, params):
    optimizer.param_groups[0]["params"], optimizer.param_groups[1]["params"] = params[:2], params[2:]


def replace_items(optimizer, params):
    for group, own in zip(optimizer.param_groups, (params[:2], params[2:]), strict=True):
        for index, param in enumerate(own):
            group["params"][index] = param


def replace_groups(optimizer, params):
    optimizer.param_groups = [optimizer.param_groups[0] | {"params": params}]


@pytest.mark.parametrize("replace", [replace_lists, replace_items, replace_groups])
def test_they_follow_parameters_that_are_replaced_and_let_go_of_the_old_ones(gradients, replace):
    old, model = list(make_network().parameters()), make_network()
    optimizer = leanadam.AdamW([{"params": old[:2]}, {"params": old[2:]}], gradients=gradients)
    old = [weakref.ref(param) for param in old]
    replace(optimizer, list(model.parameters()))
    assert all(reference() is None for reference in old)
    assert not any(kept(model, optimizer))


def test_they_follow_parameters_that_are_materialised_by_swapping(gradients):
    with torch.device("meta"):
        model = nn.Linear(64, 3)
    optimizer = leanadam.AdamW(model.parameters(), gradients=gradients)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.to_empty(device="cpu").load_state_dict(nn.Linear(64, 3).state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert not any(kept(model, optimizer))


def test_they_follow_lazy_parameters(gradients):
    model = nn.LazyLinear(3)
    optimizer = leanadam.AdamW(model.parameters(), gradients=gradients)
    assert not any(kept(model, optimizer))


def test_they_go_to_the_newest_optimizer_and_end_with_it(gradients):
    model = make_network()
    optimizer = leanadam.AdamW(model.parameters(), gradients=gradients)
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    assert not any(kept(twin, its_optimizer))
    leanadam.AdamW(twin[:2].parameters())
    assert kept(twin) == [True, True, True, True, False, False]
    del optimizer
    gc.collect()
    assert all(kept(model))


def test_an_optimizer_that_wraps_ours_is_no_rival(gradients):
    class Container(torch.optim.Optimizer):
        def step(self):
            inner.step()

    model = make_network()
    inner = leanadam.AdamW(model.parameters(), gradients=gradients)
    outer = Container(model.parameters(), {})
    assert not any(kept(model, outer) + kept(model, outer))
    assert {int(entry["step"]) for entry in inner.state.values()} == {2}


def test_a_trainer_that_its_parameters_lead_back_to_is_freed(gradients):
    class Trainer:
        def __init__(self):
            self.model = nn.Linear(64, 3)
            self.model.weight.register_hook(self.log)
            self.optimizer = leanadam.AdamW(self.model.parameters(), gradients=gradients)
            self.model(torch.ones(64)).sum().backward()

        def log(self, grad):
            pass

    reference = weakref.ref(Trainer().optimizer)
    gc.collect()
    assert reference() is None


def test_building_looks_at_each_parameter_a_fixed_number_of_times(gradients):
    looks = []

    class Counted(nn.Parameter):
        is_leaf = property(lambda self: looks.append(1) or True)
        requires_grad = property(lambda self: looks.append(1) or True)
        _post_accumulate_grad_hooks = property(
            lambda self: looks.append(1) or torch.Tensor._post_accumulate_grad_hooks.__get__(self),
            torch.Tensor._post_accumulate_grad_hooks.__set__,
        )

    def count(groups):
        looks.clear()
        leanadam.AdamW([{"params": [Counted(torch.zeros(1))]} for _ in range(groups)], gradients=gradients)
        return len(looks)

    assert count(20) == 20 * count(1) > 0


def test_pickled_groups_and_parameters_need_no_leanadam(gradients):
    model = make_network()
    model[0].weight.note = "the user's"
    optimizer = leanadam.AdamW(model.parameters(), gradients=gradients)
    assert b"leanadam" not in (pickled := pickle.dumps(optimizer.param_groups))
    assert len(pickle.loads(pickled)[0]["params"]) == 6
    torch.save(model[0].weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).note == "the user's"
