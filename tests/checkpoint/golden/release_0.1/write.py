"""How the files in this folder were written, by leanadam 0.1.0 (commit d02d11d). They are never written again.

PYTHONPATH=tests python tests/checkpoint/golden/release_0.1/write.py EMPTY_FOLDER
"""

import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import leanadam
from support import first_release as programs
from support.lightning_runs import make_trainer


def outcome(optimizer, go_on):
    """What was saved, and how the run would have gone on."""
    contents, before = programs.contents(optimizer), programs.sample(optimizer)
    optimizer = go_on() or optimizer
    codings = programs.contents(optimizer)["codings"]
    return {"contents": contents, "movement": programs.sample(optimizer) - before, "later_codings": codings}


def write_optimizer(name):
    optimizer = programs.make_optimizer(name)
    for number in range(2):
        programs.take_step(optimizer, number, slice(2))  # the last parameter gets its state after the load
    torch.save(optimizer, f"{name}.pickle")
    return outcome(optimizer, lambda: programs.take_step(optimizer, 2))


def write_configs():
    configs = {name: getattr(leanadam, name)(**programs.SHARED, **own) for name, own in programs.CONFIGS.items()}
    assert set(configs) == {name for name in leanadam.__all__ if name.endswith("Config")} - {"Config"}
    Path("configs.pickle").write_bytes(pickle.dumps(configs))
    return {name: config.keywords() for name, config in configs.items()}


def write_dcp():
    model, optimizer = programs.make_dcp_run()
    for group in optimizer.param_groups:
        group["lr"] = 2**-4
    for number in range(2):
        programs.take_step(optimizer, number)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="dcp")
    return outcome(optimizer, lambda: programs.take_step(optimizer, 2))


def write_lightning():
    config = leanadam.AdamW8bitConfig(lr=2**-4, betas=(0.8, 0.95), seed=3)

    def trained(epochs):
        trainer = make_trainer(max_epochs=epochs)
        trainer.fit(programs.make_lightning_class()(config))
        return trainer

    trainer = trained(1)
    trainer.save_checkpoint("lightning.ckpt")
    return outcome(trainer.optimizers[0], lambda: trained(2).optimizers[0]) | {"config": config.keywords()}


if __name__ == "__main__":
    assert leanadam.__version__ == "0.1.0"
    os.chdir(sys.argv[1])
    assert not os.listdir(), "give an empty folder"
    expected = {name: write_optimizer(name) for name in programs.OPTIMIZERS}
    expected |= {"configs": write_configs(), "dcp": write_dcp(), "lightning": write_lightning()}
    torch.save(expected, "expected.pt")
