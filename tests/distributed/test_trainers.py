"""The trainers' own ways to several processes. All scenarios share one pair of processes."""

import pytest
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
from support.training import assert_same, relative_error

FORMS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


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


def test_lightnings_strategies_train_and_resume(ranks):
    first, second = (rank["strategies"] for rank in ranks)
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


def test_accelerate_can_swap_the_parameters_for_shards(ranks):
    assert_same(*ranks[0]["accelerate"])


def hf_trainer(folder, form=FORMS[0], version=2, **arguments):
    """On the CPU accelerate would choose DDP, so it is told afterwards."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    from support import hf_runs

    AcceleratorState._reset_state(True)
    trainer = hf_runs.make_trainer(
        folder, max_steps=2, save_steps=1, per_device_train_batch_size=2, ddp_backend="gloo", **arguments
    )
    state = trainer.accelerator.state
    state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    PartialState._shared_state["device"] = state.device = torch.device("cpu")  # FSDP1 refuses "cpu:0"
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        state_dict_type=form,
        auto_wrap_policy="transformer_based_wrap",
        cpu_ram_efficient_loading=False,
        sync_module_states=False,
    )
    if version == 1:  # on a CPU, its offload_to_cpu makes no copy and then frees the original
        state.fsdp_plugin.state_dict_config.offload_to_cpu = False
        state.fsdp_plugin.optim_state_dict_config.offload_to_cpu = False
    trainer.is_fsdp_enabled = True
    return trainer


def second_moments(optimizer):
    """This rank's, in one vector."""
    params = [param for group in optimizer.param_groups for param in group["params"] if optimizer.state.get(param)]
    moments = [optimizer.state[param]["exp_avg_sq"] for param in params if not hasattr(optimizer, "moments")]
    moments = moments or [optimizer.moments(param)[1] for param in params]
    return torch.cat([(each.to_local() if isinstance(each, DTensor) else each).flatten() for each in moments])


def formats(optimizer):
    return {each.format for each in optimizer.memory().tensors}


def hf_resume(folder, form, version, saver):
    first = hf_trainer(folder, form, version, optim=saver)
    first.train()
    dist.barrier()
    second = hf_trainer(folder / "resumed", form, version, optim="adamw_8bit", save_strategy="no")
    second.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    unbroken, resumed = first.optimizer.optimizer, second.optimizer.optimizer
    return second_moments(resumed), second_moments(unbroken), formats(resumed)


def hf_accumulation(folder):
    """For each micro-batch but a step's last: whether any gradient has been offloaded."""
    import transformers

    seen = []

    class Look(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            seen.append(all(param.grad is not None for param in model.parameters()))

    options = {"optim_args": "gradients=offload", "gradient_accumulation_steps": 2, "save_strategy": "no"}
    trainer = hf_trainer(folder, optim="adamw_8bit", **options)
    trainer.add_callback(Look())
    trainer.train()
    return seen


def lightning_resume(folder, is_distributed):
    optimizers = []
    for name, resume_from in (("adamw_fp8", None), ("adamw_8bit", folder / "0.ckpt")):
        module = make_module(name)
        type(module).configure_model = shard
        trainer = make_trainer(
            strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_distributed),
            devices=2,
            plugins=[TorchElasticEnvironment()],
            enable_checkpointing=True,
            callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)],
        )
        trainer.fit(module, batches(2), ckpt_path=resume_from)
        optimizers += trainer.optimizers
    return second_moments(optimizers[1]), second_moments(optimizers[0]), formats(optimizers[1])


def everything(folder):
    import leanadam_hf

    leanadam_hf.register()
    outcomes = {f"Lightning {form}": lightning_resume(folder / form, form == FORMS[1]) for form in FORMS}
    outcomes |= {"strategies": fit_and_resume(folder), "accelerate": swapped_by_accelerate()}
    for form in FORMS:
        outcomes[f"HF {form}"] = hf_resume(folder / f"hf {form}", form, 2, "adamw_torch")
    outcomes["HF FSDP1"] = hf_resume(folder / "fsdp1", FORMS[1], 1, "adamw_8bit")  # a full model needs offload_to_cpu
    return outcomes | {"accumulation": hf_accumulation(folder / "accumulation")}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, everything, tmp_path_factory.mktemp("trainers"))


@pytest.mark.parametrize("run", ["HF FSDP1", *(f"{name} {form}" for name in ("HF", "Lightning") for form in FORMS)])
def test_a_trainers_resume_ends_in_8_bits_where_the_unbroken_run_does(ranks, run):
    for resumed, unbroken, used in (rank[run] for rank in ranks):
        assert relative_error(resumed, unbroken) < 0.08  # with the saved moments lost, it is over a half
        assert used - {"fp32"} == {"int8"}


def test_the_hf_trainer_offloads_the_gradients_of_every_micro_batch(ranks):
    assert [rank["accumulation"] for rank in ranks] == [[True, True]] * 2
