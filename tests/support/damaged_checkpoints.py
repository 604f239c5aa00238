"""A seeded fuzzer for `load_state_dict`."""

import collections
import copy
import random

import torch

import leanadam
from leanadam.formats import FORMATS
from leanadam.weights import WEIGHT_MODES
from support.training import assert_same, give_gradients, make_params, params_of, train

_ODD_VALUES = (
    None,
    -1,
    0,
    1,
    3,
    32,
    96,
    2**18,
    2**31,
    2**70,
    0.5,
    float("nan"),
    True,
    "int8",
    b"x",
    [],
    {},
    (),
    [1, 2],
)


def _changed_tensor(tensor, generator):
    flat = tensor.flatten()
    choices = (
        lambda: flat[: generator.randrange(len(flat) + 1)].clone(),
        lambda: torch.cat([flat, flat]),
        lambda: tensor.to(generator.choice([torch.uint8, torch.int32, torch.float64, torch.bool, torch.complex64])),
        lambda: tensor.new_zeros(()).expand(tensor.shape),
        lambda: tensor.new_zeros(()).expand(2**40),
        lambda: torch.stack([tensor, tensor], dim=-1)[..., 0],
        lambda: tensor.to("meta"),
        lambda: tensor.to_sparse(),
        lambda: tensor.unsqueeze(0),
    )
    if generator.random() < 0.5 and len(flat) and tensor.is_contiguous():
        raw = flat.view(torch.uint8)
        for _ in range(generator.choice([1, 50])):
            raw[generator.randrange(len(raw))] = generator.randrange(256)
        return tensor
    return generator.choice(choices)()


def _damage(container, generator):
    key = generator.choice(list(container) if isinstance(container, dict) else range(len(container)))
    value, draw = container[key], generator.random()
    if isinstance(value, dict | list) and value and draw < 0.9:
        _damage(value, generator)
    elif isinstance(value, torch.Tensor) and draw < 0.8:
        container[key] = _changed_tensor(value, generator)
    elif generator.random() < 0.2:
        del container[key]
    else:
        container[key] = generator.choice([*_ODD_VALUES, torch.zeros(2), torch.tensor(7)])


def fuzz_loader(rounds):
    generator, outcomes = random.Random(0), collections.Counter()
    optimizers = [
        train(leanadam.AdamW(make_params(torch.bfloat16), state=state, weights=weights, amsgrad=index % 2 == 0), 2)
        for index, (state, weights) in enumerate(zip(FORMATS, [*WEIGHT_MODES] * 2, strict=False))
    ]
    sound = [copy.deepcopy(each.state_dict()) for each in optimizers]
    sound += [train(torch.optim.AdamW(make_params()), 1).state_dict()]
    for _ in range(rounds):
        index = generator.randrange(len(optimizers))
        optimizer, checkpoint = (
            optimizers[index],
            copy.deepcopy(generator.choice([sound[index], generator.choice(sound)])),
        )
        _damage(checkpoint if generator.random() < 0.4 else checkpoint["state"], generator)
        try:
            optimizer.load_state_dict(checkpoint)
        except ValueError:
            outcomes["refused"] += 1
            assert_same(optimizer.state_dict(), sound[index])
            continue
        outcomes["loaded"] += 1
        give_gradients(params_of(optimizer), 0)
        optimizer.step()
        optimizer.memory()
        optimizers[index] = leanadam.AdamW(params_of(optimizer), **_storage(sound[index]))
        optimizers[index].load_state_dict(sound[index])
    return outcomes


def _storage(checkpoint):
    return {key: checkpoint["param_groups"][0][key] for key in ("state", "weights")}
