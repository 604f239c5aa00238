"""The trainers' own ways to several processes. The HF Trainer under torchrun is among its adapter's tests."""

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import leanadam
from support import sharded_runs
from support.lightning_runs import make_module, make_trainer
from support.networks import batches, make_network
from support.ranks import on_ranks
from support.training import assert_same


def shard(module):
    if isinstance(module.network[0].weight, DTensor):
        return
    if module.device_mesh["tensor_parallel"].size() == 1:
        fully_shard(module.network, mesh=module.device_mesh["data_parallel"])
    else:
        module.network[1] = torch.nn.Identity()
        parallelize_module(
            module.network, module.device_mesh["tensor_parallel"], {"0": ColwiseParallel(), "3": RowwiseParallel()}
        )


def fit_and_resume(folder):
    outcomes = {}
    for name, make_strategy in {
        "ddp": lambda: "ddp",
        "fsdp2": lambda: ModelParallelStrategy(2, 1),
        "fsdp2, one file": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
        "tensor parallel": lambda: ModelParallelStrategy(1, 2),
    }.items():
        for resume_from in (None, folder / name / "0.ckpt"):
            module = make_module("adamw_4bit", lr=0.01, max_grad_norm=0.1)
            if name != "ddp":
                type(module).configure_model = shard
            saving = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
            trainer = make_trainer(
                strategy=make_strategy(),
                devices=2,
                plugins=[TorchElasticEnvironment()],
                enable_checkpointing=True,
                callbacks=[saving],
            )
            trainer.fit(module, batches(4), ckpt_path=resume_from)
            outcomes.setdefault(name, []).append(sharded_runs.results(module, trainer.optimizers[0]))
    return outcomes


def test_lightnings_strategies_train_and_resume(tmp_path):
    first, second = on_ranks(2, fit_and_resume, tmp_path)
    assert_same(first, second)
    for name, (unbroken, resumed) in first.items():
        assert_same(resumed, unbroken, name)
        assert not torch.equal(unbroken[0][0], make_network()[0].weight)


def swapped_by_accelerate():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import DistributedType

    outcomes = []
    for through_accelerate in (True, False):
        model = make_network()
        if not through_accelerate:
            fully_shard(model)
        optimizer = leanadam.AdamW4bit(model.parameters(), lr=0.01, state_overrides={model[0].weight: "fp16"})
        if through_accelerate:
            # On the CPU accelerate would choose DDP, so it is told afterwards.
            accelerator = Accelerator(cpu=True)
            accelerator.state.distributed_type = DistributedType.FSDP
            accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
            model, prepared = accelerator.prepare(model, optimizer)
        assert isinstance(optimizer.param_groups[0]["params"][0], DTensor)
        for batch in batches(3):
            model(batch + dist.get_rank()).square().mean().backward()
            (prepared if through_accelerate else optimizer).step()
            optimizer.zero_grad()
        assert optimizer.memory().tensors[0].format == "fp16"
        outcomes.append(sharded_runs.results(model, optimizer))
    return outcomes


def test_accelerate_can_swap_the_parameters_for_shards():
    assert_same(*on_ranks(2, swapped_by_accelerate)[0])
