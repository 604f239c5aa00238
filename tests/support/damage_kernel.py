"""Steps damaged state of every format on the kernel at `sys.argv[1]`. Prints how many steps ran and were refused."""

import importlib.util
import itertools
import random
import sys

import torch

spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
kernel = sys.modules["leanadam._native"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernel)

import leanadam  # noqa: E402
from leanadam.formats import FORMATS  # noqa: E402
from leanadam.weights import WEIGHT_MODES  # noqa: E402
from support.cases import DTYPES, build  # noqa: E402
from support.damaged_checkpoints import fuzz_loader  # noqa: E402
from support.training import make_params, train  # noqa: E402


def scramble(tensor, share):
    raw = tensor.detach().view(-1).view(torch.uint8)
    chosen = torch.rand(len(raw)) < share
    raw[chosen] = torch.randint(256, (int(chosen.sum()),), dtype=torch.uint8)


def damage_page(page):
    kind = random.randrange(6)
    if kind == 0:
        return page[: random.randrange(len(page))].clone()
    page = page.clone()
    scramble(page[len(page) // 4 :] if kind > 1 else page, 0.3)  # mostly past the headers, so that the step goes ahead
    return page


random.seed(0)
torch.manual_seed(0)
stepped = refused = 0
for isa, state, _ in itertools.product(
    kernel.instruction_sets(), [*FORMATS, *["lossless", "lossless_bf16"] * 2], range(10)
):
    (param,) = make_params(random.choice(DTYPES), [(random.randrange(64, 90), random.choice([64, 65, 127, 257]))])
    options = {"weights": random.choice(list(WEIGHT_MODES)), "amsgrad": random.random() < 0.5}
    options |= {"block_size": random.choice([32, 96, 2048]), "weight_decay": 0.1}
    factory = random.choice([leanadam.Adam, leanadam.AdamW, leanadam.AdamWScale])
    optimizer = train(build(factory, [param], f"native:{isa}", state=state, **options), 1)
    # In place, where the loader's checks don't see it.
    for value in (*optimizer.state[param].stored.tensors.values(), param, param.grad):
        if isinstance(value, list):
            value[0] = damage_page(value[0])
        else:
            scramble(value, random.choice([0.01, 1]))
    try:
        optimizer.step()
        optimizer.step()
        stepped += 1
    except ValueError as error:
        if "a page: it is damaged" not in str(error):
            raise
        refused += 1
fuzz_loader(150)
print(stepped, refused)
