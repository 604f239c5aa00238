"""Takes a step with bitsandbytes' AdamW8bit in a forked child, in a spawned one, and then itself."""

import multiprocessing
import sys


def step(who):
    import torch
    from bitsandbytes.optim.adamw import AdamW8bit

    param = torch.nn.Parameter(torch.ones(64, 128))
    optimizer = AdamW8bit([param])
    param.sum().backward()
    optimizer.step()
    sys.stdout.write(f"{who} has {optimizer.param_groups[0].get('state')}\n")


if __name__ == "__main__":
    for method in ("spawn", "itself", "fork"):
        if method == "itself":
            step(method)
            continue
        child = multiprocessing.get_context(method).Process(target=step, args=(method,))
        child.start()
        child.join()
