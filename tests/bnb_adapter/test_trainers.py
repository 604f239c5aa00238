"""Under trainers and engines. Runs go from the real library to ours and back, through their own checkpoints."""

import accelerate
import bitsandbytes
import peft
import pytest
import torch
import transformers
from peft.optimizers import create_loraplus_optimizer

from leanadam.cli import main
from leanadam_bnb import optim
from leanadam_run import for_bitsandbytes
from support import hf_runs
from support.bitsandbytes_runs import bits, sharded_run
from support.networks import batches, make_network
from support.ranks import on_ranks
from support.training import assert_same, relative_error


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def run_trainer(folder, library, steps, checkpoint=None):
    """With the class and the keywords that HF makes of `paged_adamw_8bit`."""
    arguments = hf_runs.make_arguments(folder, max_steps=steps, save_steps=2, lr_scheduler_type="constant")
    chosen = library.AdamW, {"lr": 1e-3, "optim_bits": 8, "is_paged": True}
    trainer = transformers.Trainer(
        hf_runs.make_model(), arguments, train_dataset=hf_runs.rows(), optimizer_cls_and_kwargs=chosen
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return flat(trainer.model), bits(trainer.optimizer.optimizer)


@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")
def test_hfs_trainer(tmp_path):
    start, (expected, expected_bits) = flat(hf_runs.make_model()), run_trainer(tmp_path / "all", bitsandbytes.optim, 6)
    assert (expected_bits[0], 8 in expected_bits) == (32, True)  # the Trainer overrides embeddings
    assert run_trainer(tmp_path / "ours", for_bitsandbytes, 4, tmp_path / "all/checkpoint-2")[1] == expected_bits
    main(["convert", str(tmp_path / "ours"), "--to", "bitsandbytes", "-o", f"{tmp_path}/back/"])
    weights, last_bits = run_trainer(tmp_path / "back", bitsandbytes.optim, 6, tmp_path / "back/checkpoint-4")
    assert last_bits == expected_bits
    assert relative_error(weights - start, expected - start) < 0.03


def run_accelerate(library, load=None, save=None):
    accelerator, network = accelerate.Accelerator(cpu=True), make_network()
    network, optimizer = accelerator.prepare(network, library.AdamW8bit(network.parameters()))
    if load:
        accelerator.load_state(str(load))
    for batch in batches(3):
        accelerator.backward((network(batch) - batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state(str(save))
    return flat(network)


def test_accelerates_wrapper_and_folders(tmp_path):
    start = run_accelerate(bitsandbytes.optim, save=tmp_path / "first")
    for name, library in (("ours", optim), ("theirs", bitsandbytes.optim)):
        run_accelerate(library, tmp_path / "first", tmp_path / name)
    main(["convert", str(tmp_path / "ours"), "--to", "bitsandbytes", "-o", f"{tmp_path}/back/"])
    ends = [run_accelerate(bitsandbytes.optim, tmp_path / name, tmp_path / "last") for name in ("back", "theirs")]
    assert relative_error(*(end - start for end in ends)) < 0.03


def test_pefts_loraplus_gives_embeddings_32_bits():
    config = peft.LoraConfig(r=64, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["wte"])
    model = peft.get_peft_model(hf_runs.make_model(), config)
    optimizer = create_loraplus_optimizer(model, optim.AdamW8bit, lr=1e-3, loraplus_lr_ratio=4)
    assert sorted(bits(optimizer)) == [8, 8, 32]


@pytest.mark.full
def test_fsdp2_resumes_exactly_and_on_other_ranks(tmp_path):
    (expected, _), (resumed, _) = (on_ranks(2, sharded_run, tmp_path, 4, resume) for resume in (False, True))
    assert expected[0] == [32, 8, 8, 8, 8, 8]
    assert_same(resumed, expected)
    torch.testing.assert_close(on_ranks(1, sharded_run, tmp_path, 4, True)[0], expected, rtol=0, atol=1e-3)
