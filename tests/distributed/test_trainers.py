"""The trainers' own ways to several processes. All scenarios share one pair of processes."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import leanadam
from support import sharded_runs
from support.fsdp1_on_cpu import fsdp1_on_cpu
from support.lightning_runs import make_module, make_trainer
from support.networks import batches, make_network
from support.ranks import on_ranks
from support.training import assert_same, relative_error

FORMS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
ACCUMULATING = {"optim": "adamw_8bit", "gradient_accumulation_steps": 2, "save_strategy": "no"}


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


def lightning_trainer(folder, strategy):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    plugins = [TorchElasticEnvironment()]
    return make_trainer(strategy=strategy, devices=2, plugins=plugins, enable_checkpointing=True, callbacks=[saving])


def fit_and_resume(folder, optimizer="adamw_4bit"):
    outcomes = {}
    for name, make_strategy in {
        "ddp": lambda: "ddp",
        "fsdp2": lambda: ModelParallelStrategy(2, 1),
        "fsdp2, one file": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
        "tensor parallel": lambda: ModelParallelStrategy(1, 2),
    }.items():
        for resume_from in (None, folder / name / "0.ckpt"):
            module = make_module(optimizer, lr=0.01, max_grad_norm=0.1)
            if name != "ddp":
                type(module).configure_model = shard
            trainer = lightning_trainer(folder / name, make_strategy())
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
    from accelerate import Accelerator

    outcomes = []
    for through_accelerate in (True, False):
        model = make_network()
        if not through_accelerate:
            fully_shard(model)
        optimizer = leanadam.AdamW4bit(model.parameters(), lr=0.01, state_overrides={model[0].weight: "fp16"})
        if through_accelerate:
            accelerator = use_fsdp(Accelerator(cpu=True), fsdp_plugin(2))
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


def fsdp_plugin(version, form=FORMS[0], **keywords):
    from accelerate import FullyShardedDataParallelPlugin

    fixed = {"cpu_ram_efficient_loading": False, "sync_module_states": False}
    return FullyShardedDataParallelPlugin(fsdp_version=version, state_dict_type=form, **fixed, **keywords)


def reset_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)


def use_fsdp(accelerator, plugin):
    """On the CPU accelerate would choose DDP, so it is told afterwards."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    accelerator.state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    accelerator.state.fsdp_plugin = plugin
    return accelerator


def accelerate_fsdp1(folder, form, original):
    from accelerate import Accelerator

    optimizers = []
    for resumes in (False, True):
        reset_accelerate()
        accelerator = use_fsdp(Accelerator(cpu=True), fsdp_plugin(1, form, use_orig_params=original))
        model = make_network().bfloat16()
        model = model if original else accelerator.prepare(model)
        optimizer = leanadam.AdamW8bit(model.parameters(), weights="auto" if resumes else "kahan")
        model, prepared = accelerator.prepare(model, optimizer) if original else (model, accelerator.prepare(optimizer))
        if resumes:
            accelerator.load_state(str(folder))
        for batch in list(batches(2))[resumes:]:
            accelerator.backward(model((batch + dist.get_rank()).bfloat16()).square().mean())
            prepared.step()
            prepared.zero_grad()
            if not folder.exists():
                dist.barrier()
                accelerator.save_state(str(folder))
                dist.barrier()
        assert {each.weights for each in optimizer.memory().tensors if each.elements} == {"kahan"}
        optimizers.append(optimizer)
    return second_moments(optimizers[1]), second_moments(optimizers[0]), formats(optimizers[1])


def hf_trainer(folder, plugin, model=None, **arguments):
    from support import hf_runs

    reset_accelerate()
    fixed = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "ddp_backend": "gloo"}
    trainer = hf_runs.make_trainer(folder, model, **fixed, **arguments)
    if plugin:
        use_fsdp(trainer.accelerator, plugin)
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


def hf_resume(folder, version, form, **keywords):
    """From torch's AdamW. The Trainer takes the gradient norm too, and its limit is too high to clip."""

    def start(folder, **arguments):
        plugin = fsdp_plugin(version, form, auto_wrap_policy="transformer_based_wrap", **keywords)
        return hf_trainer(folder, plugin, logging_steps=1, max_grad_norm=1e3, **arguments)

    (first := start(folder, optim="adamw_torch")).train()
    dist.barrier()
    second = start(folder / "resumed", optim="adamw_8bit", optim_args="max_grad_norm=1e3", save_strategy="no")
    second.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    unbroken, resumed = first.optimizer.optimizer, second.optimizer.optimizer
    assert resumed.grad_norm == pytest.approx(second.state.log_history[-2]["grad_norm"], rel=1e-4)
    return second_moments(resumed), second_moments(unbroken), formats(resumed)


def whole_gradients(model):
    """Those that FSDP2 keeps to itself under `no_sync`."""
    groups = {each._get_fsdp_state()._fsdp_param_group for each in model.modules() if isinstance(each, FSDPModule)}
    params = [param for group in groups - {None} for param in group.fsdp_params]
    return [grad for param in params for grad in (param.unsharded_accumulated_grad, param._unsharded_param.grad)]


def gradients_held(trainer):
    """Trains, and counts the gradients that take memory after each micro-batch."""
    import transformers

    held = []

    class Look(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            grads = (*whole_gradients(model), *(param.grad for param in model.parameters()))
            held.append(sum(type(getattr(grad, "_local_tensor", grad)) is torch.Tensor for grad in grads))

        on_pre_optimizer_step = on_substep_end

    trainer.add_callback(Look())
    trainer.train()
    return held


def hf_accumulation(folder, gradients):
    plugin = fsdp_plugin(2, auto_wrap_policy="transformer_based_wrap")
    trainer = hf_trainer(folder, plugin, optim_args=f"gradients={gradients}", **ACCUMULATING)
    return gradients_held(trainer), second_moments(trainer.optimizer.optimizer)


def hf_plain_parameters(folder):
    """An adapter on a model that was sharded as it was loaded is no DTensor, and the Trainer averages its gradient."""
    import transformers
    from transformers.distributed import DistributedConfig

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(folder)
    dist.barrier()

    def train(gradients, **arguments):
        model = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
        transformers.set_seed(0)
        model.model.layers[0].mlp.act_fn = adapter = torch.nn.Linear(64, 64)
        arguments |= {"optim_args": f"gradients={gradients}", "adam_epsilon": 1e-3, "learning_rate": 0.1}
        trainer = hf_trainer(folder, None, model, **ACCUMULATING | arguments)
        return gradients_held(trainer), adapter.weight.detach()

    outcomes = [train("keep"), train("offload")]
    with pytest.raises(RuntimeError, match="release"):
        train("release", gradient_accumulation_steps=1, max_grad_norm=0)
    return outcomes


class FSDPOnCPU(FSDPStrategy):
    """The Trainer asks for a GPU only if the strategy's class is Lightning's own."""


def lightning_fsdp1(folder, kind):
    options = {"max_grad_norm": 0.1, "weight_decay": 0.1}
    optimizers = []
    for name, resume_from in (("adamw_fp8", None), ("adamw_8bit", folder / "0.ckpt")):
        trainer = lightning_trainer(folder, FSDPOnCPU(state_dict_type=kind))
        trainer.fit(make_module(name, **options), batches(2), ckpt_path=resume_from)
        optimizers += trainer.optimizers
    dist.all_gather_object(norms := [None, None], optimizers[1].grad_norm)
    assert norms[0] == norms[1] > 0.1
    assert [(len(each["params"]), each["weight_decay"]) for each in optimizers[1].param_groups] == [(2, 0.1), (4, 0)]
    with pytest.raises(ValueError, match="use_orig_params=True"):
        lightning_trainer(folder, FSDPOnCPU(use_orig_params=False)).fit(make_module(**options), batches(2))
    return second_moments(optimizers[1]), second_moments(optimizers[0]), formats(optimizers[1])


def lightning_resume(folder, is_distributed):
    optimizers = []
    for name, resume_from in (("adamw_fp8", None), ("adamw_8bit", folder / "0.ckpt")):
        module = make_module(name)
        type(module).configure_model = shard
        trainer = lightning_trainer(folder, ModelParallelStrategy(2, 1, save_distributed_checkpoint=is_distributed))
        trainer.fit(module, batches(2), ckpt_path=resume_from)
        optimizers += trainer.optimizers
    return second_moments(optimizers[1]), second_moments(optimizers[0]), formats(optimizers[1])


RESUMES = {
    "Lightning, FSDP2, full": functools.partial(lightning_resume, is_distributed=False),
    "Lightning, FSDP2, sharded": functools.partial(lightning_resume, is_distributed=True),
    "Lightning, FSDP1, full": functools.partial(lightning_fsdp1, kind="full"),
    "Lightning, FSDP1, sharded": functools.partial(lightning_fsdp1, kind="sharded"),
    "accelerate, FSDP1, full": functools.partial(accelerate_fsdp1, form=FORMS[0], original=False),
    "accelerate, FSDP1, sharded": functools.partial(accelerate_fsdp1, form=FORMS[1], original=True),
    "HF, FSDP2, full": functools.partial(hf_resume, version=2, form=FORMS[0]),
    "HF, FSDP2, sharded": functools.partial(hf_resume, version=2, form=FORMS[1]),
    "HF, FSDP1, full": functools.partial(hf_resume, version=1, form=FORMS[0], use_orig_params=True),
    "HF, FSDP1, sharded": functools.partial(hf_resume, version=1, form=FORMS[1], use_orig_params=False),
}


def everything(folder):
    import leanadam_hf

    leanadam_hf.register()
    outcomes = {"strategies": fit_and_resume(folder), "accelerate": swapped_by_accelerate()}
    with fsdp1_on_cpu():
        outcomes |= {name: run(folder / name) for name, run in RESUMES.items()}
    outcomes["accumulation"] = [hf_accumulation(folder / "accumulation", mode) for mode in ("keep", "offload")]
    return outcomes | {"plain": hf_plain_parameters(folder / "plain")}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, everything, tmp_path_factory.mktemp("trainers"))


@pytest.mark.parametrize("run", RESUMES)
def test_a_trainers_resume_ends_in_8_bits_where_the_unbroken_run_does(ranks, run):
    for resumed, unbroken, used in (rank[run] for rank in ranks):
        assert relative_error(resumed, unbroken) < 0.08  # with the saved moments lost, it is over a half
        assert used - {"fp32"} == {"int8"}


@pytest.mark.parametrize("run", ["accumulation", "plain"])
def test_the_hf_trainer_holds_no_offloaded_gradient_in_the_first_step_or_under_accumulation(ranks, run):
    for (kept, expected), (offloaded, actual) in (rank[run] for rank in ranks):
        assert all(kept)
        assert offloaded == [0] * 4
        assert relative_error(actual, expected) < 0.01


def test_the_hf_trainer_averages_the_offloaded_gradients_of_plain_parameters_beside_dtensors(ranks):
    assert_same(*(rank["plain"][1] for rank in ranks))


def muon_in_trainers(folder):
    import leanadam_hf

    leanadam_hf.register()
    outcomes = fit_and_resume(folder, "muon_8bit")
    for resume_from in (None, str(folder / "hf/checkpoint-1")):
        plugin = fsdp_plugin(2, FORMS[1], auto_wrap_policy="transformer_based_wrap")
        trainer = hf_trainer(folder / ("again" if resume_from else "hf"), plugin, optim="muon_8bit")
        trainer.train(resume_from_checkpoint=resume_from)
        dist.barrier()
        outcomes.setdefault("hf", []).append(sharded_runs.results(trainer.model, trainer.optimizer.optimizer))
    with fsdp1_on_cpu(), pytest.raises(RuntimeError, match="whole matrices, and FSDP1"):
        hf_trainer(folder / "flat", fsdp_plugin(1, use_orig_params=True), optim="muon_8bit").train()
    return outcomes


@pytest.mark.full
def test_muon_trains_and_resumes_under_the_trainers_engines(tmp_path):
    first, second = on_ranks(2, muon_in_trainers, tmp_path)
    assert_same(first, second)
    for name, (unbroken, resumed) in first.items():
        assert_same(resumed, unbroken, name)
        assert {len(each) for each in unbroken} == {2, 3}  # a weight with one moment or with two
