"""Runs under the real DeepSpeed, for a rank to do. Import this only in a process of its own: it patches accelerate."""

import argparse
import contextlib
import io
import json
import logging
import logging.handlers
import shutil

import accelerate
import deepspeed
import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from deepspeed.checkpoint import ds_to_universal
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from transformers import Trainer

import leanadam
import leanadam_hf
import leanadam_lightning
import zero_offload
from leanadam import cli

deepspeed.utils.logger.setLevel(logging.ERROR)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo does the job, and needs no compiler
deepspeed.DeepSpeedEngine._supported_optims(None)  # which imports fairseq: once, before the ranks are forked
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU, if slowly
# With no GPU, accelerate would take each rank to be alone.
accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)

WIDTH = 1024
HYPERPARAMETERS = {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.5}


def make_network():
    """On two ranks, each has just enough of the matrices for 8-bit state."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH + 1)
    return torch.nn.Sequential(*layers)


def groups_of(network):
    return [
        {"params": [param for param in network.parameters() if param.ndim > 1]},
        {"params": [param for param in network.parameters() if param.ndim == 1], "weight_decay": 0.0},
    ]


def batch(step, rank=None):
    both = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(step))
    return both if rank is None else both[rank :: dist.get_world_size()]


def loss_of(network, inputs):
    return (network(inputs.to(next(network.parameters()).dtype)).float() - 1).square().mean()


def make_config(stage, offload=False, zero=(), **others):
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 2**22)
    own = {"stage": stage, **buckets, **({"offload_optimizer": {"device": "cpu"}} if offload else {}), **dict(zero)}
    return {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.1, "zero_optimization": own, **others}


def make_engine(config, kind=leanadam.AdamW8bit, network=None, **options):
    network = network or make_network()
    optimizer = kind(groups_of(network), **HYPERPARAMETERS | options)
    config = config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    """Under fp16, each step comes after a batch that overflows on one rank."""
    for step in steps:
        for factor in [1e9 if dist.get_rank() else 1] * engine.fp16_enabled() + [1]:
            engine.backward(loss_of(engine, batch(step, dist.get_rank())) * factor)
            engine.step()
    return engine


def monitored(config):
    """The lines that are logged by the end of the first step and of the third, and rank 0's report."""
    logging.getLogger("leanadam").addHandler(log := logging.handlers.BufferingHandler(100))
    engine = train(make_engine(config, announce=True, monitor=True), [0])
    first = [record.getMessage() for record in log.buffer]
    optimizer = train(engine, [1, 2]).optimizer.optimizer
    logging.getLogger("leanadam").removeHandler(log)
    return first, len(log.buffer), optimizer.health() if dist.get_rank() == 0 else None


def weights(module):
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return torch.cat([param.detach().float().flatten() for param in module.parameters()])


def in_one_process(steps):
    network = make_network()
    optimizer = torch.optim.AdamW(groups_of(network), **HYPERPARAMETERS)
    for step in range(steps):
        loss_of(network, batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return weights(network)


def error_of(module, expected):
    """Relative to how far the expected weights have moved."""
    return float((weights(module) - expected).norm() / (expected - weights(make_network())).norm())


def described(optimizer):
    """The class that steps, and what it keeps."""
    formats = sorted(tensor.format for tensor in optimizer.memory().tensors)
    steps = {int(entry["step"]) for entry in optimizer.state.values()}
    return {"class": type(optimizer).__name__, "formats": formats, "steps": steps}


def refusal(function, *arguments, kinds=(ValueError, RuntimeError), **keywords):
    try:
        function(*arguments, **keywords)
    except kinds as error:
        return str(error)
    return "not refused"


def printed(main, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, arguments)))
    return output.getvalue()


def shard_in(folder):
    (shard,) = folder.glob(f"*/*zero_pp_rank_{dist.get_rank()}_*_optim_states.pt")
    return shard


def directly(folder, config, **options):
    unbroken = train(make_engine(config, **options), range(2))
    unbroken.save_checkpoint(folder)
    resumed = make_engine(config, **options)
    resumed.load_checkpoint(folder)
    for engine in (unbroken, resumed):
        train(engine, [2])
    report = unbroken.basic_optimizer.memory()
    return described(resumed.basic_optimizer) | {
        "error": error_of(unbroken, EXPECTED),
        "is_exact": torch.equal(weights(resumed), weights(unbroken)),
        "skipped": resumed.skipped_steps,
        "bytes_each": report.state_bytes / max(sum(tensor.elements for tensor in report.tensors), 1),
        "inspected": json.loads(printed(cli.main, "inspect", "--json", shard_in(folder))),
    }


def streams_of(engine):
    return [entry["stream"] for entry in engine.basic_optimizer.state.values()]


def streams_of_equal_partitions():
    network = make_network()
    for param in network.parameters():
        torch.nn.init.zeros_(param)
    return streams_of(train(make_engine(make_config(3, zero={"sub_group_size": 1}), network=network), [0]))


def convert_in_place(folder):
    shard = shard_in(folder)
    printed(cli.main, "convert", shard, "--to", "torch", "-o", converted := shard.with_suffix(".new"))
    shutil.move(converted, shard)
    dist.barrier()


def to_and_from_torchs_adamw(folder):
    train(make_engine(make_config(2), torch.optim.AdamW), range(1)).save_checkpoint(folder / "torch")
    ours = make_engine(make_config(2))
    ours.load_checkpoint(folder / "torch")
    train(ours, [1]).save_checkpoint(folder / "ours")
    convert_in_place(folder / "ours")
    theirs = make_engine(make_config(2), torch.optim.AdamW)
    theirs.load_checkpoint(folder / "ours")
    return {"streams": streams_of(ours), "error": error_of(train(theirs, [2]), EXPECTED)}


def make_universal(folder, name):
    paths = {"input_folder": str(folder / "global_step2"), "output_folder": str(folder / name)}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ds_to_universal.main(argparse.Namespace(**paths, **flags, num_extract_workers=1, num_merge_workers=1))


def save_for_other_ranks(folder, stage):
    """Returns what DeepSpeed's tool says to codes."""
    train(make_engine(make_config(stage)), range(2)).save_checkpoint(folder)
    message = None if dist.get_rank() else refusal(make_universal, folder, "from codes", kinds=KeyError)
    dist.barrier()
    convert_in_place(folder)
    if not dist.get_rank():
        make_universal(folder, "universal")
    return message


def resume_on_other_ranks(folder, stage):
    engine = make_engine(make_config(stage, checkpoint={"load_universal": True}))
    engine.load_checkpoint(folder)
    return described(train(engine, [2]).basic_optimizer) | {"error": error_of(engine, EXPECTED)}


def refused_on_other_ranks(folder, stage):
    return refusal(lambda: make_engine(make_config(stage)).load_checkpoint(folder), kinds=Exception)


def refused_directly(config, clips=False, **options):
    torch.manual_seed(0)
    network = torch.nn.Linear(WIDTH, 8)
    if "state_overrides" in options:
        options = options | {"state_overrides": {network.weight: options["state_overrides"]}}
    engine = make_engine(config, network=network, **options)
    before = weights(engine)

    def step():
        engine.backward(loss_of(engine, batch(0)))
        if clips:
            engine.basic_optimizer.clip_grad_norm_(1.0)
        engine.step()

    return refusal(step), torch.equal(weights(engine), before)


def refused_when_saving(folder, config):
    return refusal(train(make_engine(config), [0]).save_checkpoint, folder)


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def through_accelerate(folder, config):
    def run(first):
        reset_accelerate()
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config | {"gradient_accumulation_steps": 1})
        accelerator, network = accelerate.Accelerator(deepspeed_plugin=plugin), make_network()
        engine, optimizer = accelerator.prepare(network, leanadam.AdamW8bit(groups_of(network), **HYPERPARAMETERS))
        if first:
            accelerator.load_state(folder)
        for step in range(first, 3):
            if step == 2 and not first:
                accelerator.save_state(folder)
            accelerator.backward(loss_of(engine, batch(step, dist.get_rank())))
            optimizer.step()
            optimizer.zero_grad()
        return engine

    return compared(run(0), run(2))


def compared(unbroken, resumed):
    is_exact = torch.equal(weights(resumed), weights(unbroken))
    return described(resumed.basic_optimizer) | {"error": error_of(unbroken, EXPECTED), "is_exact": is_exact}


class ForTheTrainer(torch.nn.Module):
    def __init__(self, embeds):
        super().__init__()
        self.network = make_network()
        self.embedding = torch.nn.Embedding(2 * WIDTH, WIDTH) if embeds else None

    def forward(self, inputs):
        inputs = inputs + self.embedding(torch.arange(len(inputs))) if self.embedding else inputs
        return {"loss": loss_of(self.network, inputs)}


def make_trainer(folder, config, route="name", optim_args=None, **others):
    reset_accelerate()
    leanadam_hf.unregister() if route == "no patch" else leanadam_hf.register()
    arguments = transformers.TrainingArguments(
        str(folder),
        **({"optim": "adamw_8bit"} if route == "name" else {}),
        optim_args=optim_args,
        deepspeed=config,
        learning_rate=HYPERPARAMETERS["lr"],
        adam_epsilon=HYPERPARAMETERS["eps"],
        weight_decay=HYPERPARAMETERS["weight_decay"],
        lr_scheduler_type="constant",
        max_grad_norm=0.1,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        max_steps=3,
        save_steps=2,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        **others,
    )
    model, keywords = ForTheTrainer(embeds="embedding" in (optim_args or "")), {}
    if route == "no patch":
        keywords["optimizer_cls_and_kwargs"] = leanadam_hf.optimizer_cls_and_kwargs("adamw_8bit", arguments, model)
    if route == "built":
        keywords["optimizers"] = leanadam.AdamW8bit(model.parameters()), None
    rows = [{"inputs": row} for step in range(3) for row in batch(step)]
    return Trainer(model, arguments, train_dataset=rows, **keywords)


def through_the_trainer(folder, config, *choices):
    engines = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        trainer = make_trainer(folder, config, *choices)
        trainer.args.save_strategy = "no" if checkpoint else trainer.args.save_strategy
        trainer.train(resume_from_checkpoint=checkpoint)
        engines.append(trainer.deepspeed)
    return compared(*engines)


def with_embedding_state(folder):
    trainer = make_trainer(folder, make_config(2), "name", "embedding_state=fp32")
    trainer.args.save_strategy, trainer.args.max_steps = "no", 1
    trainer.train()
    optimizer = trainer.deepspeed.basic_optimizer
    reports = zip(optimizer.memory().tensors, optimizer.param_groups, strict=True)
    return [(tensor.elements // WIDTH, tensor.format, group["weight_decay"]) for tensor, group in reports]


def refused_by_the_trainer(folder, *choices):
    return refusal(lambda: make_trainer(folder, *choices).train())


class OnTheCpu(DeepSpeedStrategy):
    """Lightning's own asks for GPUs in these places."""

    root_device = torch.device("cpu", 0)
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


class ForLightning(lightning.LightningModule):
    def configure_model(self):
        self.layers = make_network()

    def training_step(self, inputs):
        return loss_of(self.layers, inputs)

    def configure_optimizers(self):
        return leanadam_lightning.configure_optimizers(self, "adamw_8bit", **HYPERPARAMETERS)


def lightning_trainer(strategy, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        gradient_clip_val=0.1,
        max_steps=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def through_lightning(folder, stage, offload):
    engines = []
    for checkpoint in (None, folder / "2.ckpt"):
        buckets = {"allgather_bucket_size": 2**22, "reduce_bucket_size": 2**22}
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, auto_insert_metric_name=False)
        strategy = OnTheCpu(stage=stage, offload_optimizer=offload, logging_batch_size_per_gpu=2, **buckets)
        trainer = lightning_trainer(strategy, callbacks=[saving])
        inputs = [batch(step, dist.get_rank()) for step in range(2 if checkpoint else 0, 3)]
        trainer.fit(ForLightning(), iter(inputs), ckpt_path=checkpoint)
        engines.append(trainer.strategy.deepspeed_engine)
    return compared(*engines)


def skips_in_logs(folder, config):
    """What the Trainer and Lightning log after three steps under fp16, of which DeepSpeed skips the first."""
    inputs = [batch(0) * torch.nan, batch(1), batch(2)]
    trainer = make_trainer(folder, config, fp16=True)
    trainer.args.save_strategy, trainer.train_dataset = "no", [{"inputs": row} for rows in inputs for row in rows]
    leanadam_hf.log_health(trainer)
    trainer.train()
    strategy = OnTheCpu(config=config | {"zero_allow_untested_optimizer": True})
    other = lightning_trainer(
        strategy, callbacks=[leanadam_lightning.HealthLogger()], log_every_n_steps=3, enable_checkpointing=False
    )
    other.fit(ForLightning(), iter(inputs))
    return [float(logs["leanadam/skipped_steps"]) for logs in (trainer.state.log_history[-1], other.callback_metrics)]


def lightning_with_a_block(choice=None):
    """The class that steps. `choice` takes the place of the module's `configure_optimizers`."""
    config, module = make_config(2, optimizer={"type": "AdamW", "params": {"torch_adam": True}}), ForLightning()
    if choice:
        module.configure_optimizers = lambda: choice(module.parameters())
    trainer = lightning_trainer(OnTheCpu(config=config), enable_checkpointing=False)
    trainer.fit(module, (batch(step, dist.get_rank()) for step in range(3)))
    return type(trainer.strategy.deepspeed_engine.basic_optimizer)


def the_recipe(folder):
    return [printed(zero_offload.main, "--checkpoint", folder, "--steps", steps) for steps in (2, 3)]


torch.set_num_threads(1)  # a process that has started threads can't be forked
EXPECTED = in_one_process(3)
