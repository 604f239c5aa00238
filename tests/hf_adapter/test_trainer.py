import os
import pickle
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from transformers.trainer_utils import HPSearchBackend
from transformers.training_args import OptimizerNames

import leanadam
import leanadam_hf
from support.hf_runs import make_arguments, make_model, make_trainer, rows
from support.training import ROOT, assert_same, relative_error, run_python, snapshot


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    leanadam_hf.register()
    yield
    leanadam_hf.unregister()


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    ("gradients", "arguments"),
    [("offload", {"gradient_accumulation_steps": 4, "max_grad_norm": 0.1}), ("release", {"max_grad_norm": 0})],
)
def test_taking_gradients_trains_logs_and_resumes_as_keeping_them(tmp_path, gradients, arguments):
    arguments |= {"optim": "lean_adamw", "adam_epsilon": 1e-3, "learning_rate": 0.01, "logging_steps": 1}
    arguments |= {"per_device_train_batch_size": 2}
    trainers = []
    for run, mode in enumerate(("keep", gradients, gradients)):
        trainers.append(make_trainer(tmp_path / str(run), optim_args=f"gradients={mode}", **arguments))
        trainers[-1].train(resume_from_checkpoint=str(tmp_path / "1/checkpoint-3") if run == 2 else None)
    kept, taken, resumed = trainers
    torch.testing.assert_close(taken.model.state_dict(), kept.model.state_dict(), rtol=0, atol=1e-6)
    assert_same(snapshot(resumed.optimizer), snapshot(taken.optimizer))
    if gradients == "release" and transformers.__version__ < "5":
        return  # which logs a norm only where it clips
    norms = [[each["grad_norm"] for each in trainer.state.log_history[:-1]] for trainer in (kept, taken)]
    assert min(norms[0]) > 0.1
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


@pytest.mark.usefixtures("registered")
def test_release_refuses_the_trainers_clipping_and_accumulation_up_front(tmp_path):
    trainer = make_trainer(tmp_path, optim="adamw_8bit", optim_args="gradients=release", gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match=r"max_grad_norm=0.*gradient_accumulation_steps=1"):
        trainer.create_optimizer()


@pytest.mark.usefixtures("registered")
def test_offloaded_gradients_are_unscaled_as_kept_ones_through_an_overflow(tmp_path):
    outcomes = []
    for mode in ("keep", "offload"):
        arguments = {"optim": "lean_adamw", "adam_epsilon": 1e-3, "learning_rate": 0.01, "max_grad_norm": 0.1}
        arguments |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        trainer = make_trainer(tmp_path / mode, optim_args=f"gradients={mode}", **arguments)
        # What fp16=True sets up, which accelerate does only on an accelerator.
        trainer.args.fp16, trainer.accelerator.native_amp = True, True
        trainer.accelerator.state._mixed_precision = "fp16"
        trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
        try:
            trainer.train()
        finally:
            trainer.accelerator.state._reset_state(reset_partial_state=True)
        outcomes.append([trainer.model.state_dict(), scaler.get_scale()])
    torch.testing.assert_close(*outcomes, rtol=0, atol=1e-4)
    assert scaler.get_scale() == 2**8


def test_a_bitsandbytes_run_resumes_under_leanadam(tmp_path):
    theirs = make_trainer(tmp_path / "a", optim="adamw_8bit", learning_rate=0.01)
    theirs.train()
    leanadam_hf.register()
    try:
        ours = make_trainer(tmp_path / "b", optim="adamw_8bit", learning_rate=0.01)
        ours.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    finally:
        leanadam_hf.unregister()
    assert [type(each.optimizer.optimizer).__module__.split(".")[0] for each in (theirs, ours)] == [
        "bitsandbytes",
        "leanadam",
    ]
    start = type(ours.model).from_pretrained(tmp_path / "a/checkpoint-3").lm_head.weight
    assert relative_error(ours.model.lm_head.weight - start, theirs.model.lm_head.weight - start) < 0.02


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("name", leanadam.VARIANTS)
def test_each_name_trains_and_resumes_exactly(tmp_path, name):
    unbroken, resumed = (make_trainer(tmp_path / run, optim=name, learning_rate=0.01, weight_decay=0.1) for run in "ab")
    start = unbroken.model.lm_head.weight.clone()
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert type(unbroken.optimizer.optimizer) is leanadam.VARIANTS[name].config.optimizer_class
    assert not torch.equal(unbroken.model.lm_head.weight, start)
    assert_same(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


@pytest.mark.usefixtures("registered")
def test_the_trainers_arguments_reach_the_optimizer(tmp_path):
    arguments = {"learning_rate": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.25}
    trainer = make_trainer(tmp_path, optim=" Lean_AdamW", optim_args="State = INT4 , amsgrad=True", **arguments)
    trainer.create_optimizer()
    keys = ("lr", "betas", "eps", "state", "amsgrad", "weight_decay")
    assert [[group[key] for key in keys] for group in trainer.optimizer.param_groups] == [
        [0.5, (0.9, 0.9), 1e-3, "int4", True, decay] for decay in (0.25, 0.0)
    ]


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("blocksize=64", "Did you mean 'block_size'"),
        ("embeding_state=fp32", "Did you mean 'embedding_state'"),
        ("embedding_state=fp31", "Did you mean 'fp32'"),
        ("placement=cpus", "Did you mean 'cpu'"),
        ("weight_decay=0.3", "TrainingArguments"),
    ],
)
def test_optim_args_that_would_do_nothing_are_refused(tmp_path, typed, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path, optim="adamw_8bit", optim_args=typed).create_optimizer()


@pytest.mark.usefixtures("registered")
def test_other_names_stay_as_they_were(tmp_path):
    trainer = make_trainer(tmp_path, optim="adamw_torch")
    assert trainer.get_optimizer_cls_and_kwargs(trainer.args)[0] is torch.optim.AdamW
    with pytest.raises(ImportError, match="bitsandbytes"):
        make_trainer(tmp_path, optim="adamw_bnb_8bit").create_optimizer()


@pytest.mark.usefixtures("registered")
def test_saved_arguments_load_without_the_adapter(tmp_path):
    torch.save(make_trainer(tmp_path, optim="lean_adamw").args, tmp_path / "training_args.bin")
    leanadam_hf.unregister()
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).optim == "lean_adamw"


@pytest.mark.usefixtures("registered")
def test_a_worker_that_has_not_registered_refuses_adamw_8bit_and_names_the_remedy(tmp_path):
    sent = pickle.dumps(make_arguments(tmp_path, optim="adamw_8bit"))
    assert transformers.Trainer.get_optimizer_cls_and_kwargs(pickle.loads(sent))[0] is leanadam.AdamW8bit
    leanadam_hf.unregister()
    with pytest.raises(ValueError, match=r"leanadam_hf\.register"):
        transformers.Trainer.get_optimizer_cls_and_kwargs(pickle.loads(sent))
    assert pickle.loads(pickle.dumps(OptimizerNames.ADAMW_8BIT)) is OptimizerNames.ADAMW_8BIT


def test_register_survives_a_renamed_private_method(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_optimizer_and_scheduler")
    try:
        leanadam_hf.register()
        assert type(make_trainer(tmp_path, optim="adamw_4bit").create_optimizer()) is leanadam.AdamW4bit
    finally:
        leanadam_hf.unregister()


@pytest.mark.parametrize("in_a_worker", [False, True])
def test_a_searchs_trial_gets_its_rate_and_its_model_on_the_route_with_no_patching(tmp_path, in_a_worker):
    arguments = make_arguments(tmp_path, optim_args="embedding_state=fp32", max_steps=1, save_strategy="no")
    choice = leanadam_hf.optimizer_cls_and_kwargs("adamw_8bit", arguments, make_model())
    choice[1]["seed"] = 7
    if in_a_worker:
        arguments, choice = pickle.loads(pickle.dumps((arguments, choice)))
    trainer = transformers.Trainer(
        None, arguments, None, rows(), model_init=make_model, optimizer_cls_and_kwargs=choice
    )
    trainer.hp_search_backend = HPSearchBackend.RAY
    trainer._hp_search_setup({"learning_rate": 0.5, "weight_decay": 0.25})  # as each trial does
    trainer.hp_search_backend = None
    trainer.train()
    assert [trainer.optimizer.param_groups[0][key] for key in ("initial_lr", "weight_decay", "seed")] == [0.5, 0.25, 7]
    formats = {tensor.shape: tensor.format for tensor in trainer.optimizer.optimizer.memory().tensors}
    assert (formats[128, 64], formats[64, 192]) == ("fp32", "int8")


def test_unregister_undoes_register(tmp_path):
    def stock_parts():
        return list(OptimizerNames), dict(OptimizerNames.__members__), transformers.Trainer.get_optimizer_cls_and_kwargs

    before = stock_parts()
    leanadam_hf.register()
    leanadam_hf.register()
    assert stock_parts() != before
    leanadam_hf.unregister()
    assert stock_parts() == before
    with pytest.raises(ValueError, match="lean_adamw"):
        make_trainer(tmp_path, optim="lean_adamw")


def test_importing_alone_changes_nothing():
    assert run_python("-c", "import sys, leanadam_hf; print('torch' in sys.modules)").strip() == "False"


@pytest.mark.usefixtures("registered")
def test_one_line_says_what_runs_and_none_speaks_of_what_does_not(tmp_path, caplog):
    leanadam_hf.unregister()
    leanadam_hf.register()
    make_trainer(tmp_path, optim="adamw_4bit", max_steps=2).train()
    (line,) = (record.getMessage() for record in caplog.records if record.name.startswith("leanadam"))
    assert line.startswith("leanadam runs AdamW4bit: state int4")


def seq2seq_trainer(folder, **arguments):
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=64, d_model=64, d_ff=64, num_layers=1, num_heads=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).to(torch.bfloat16)
    arguments = make_arguments(folder, transformers.Seq2SeqTrainingArguments, **arguments)
    return transformers.Seq2SeqTrainer(model, arguments, train_dataset=rows())


def lora_trainer(folder, **arguments):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=32, target_modules=["c_attn"], fan_in_fan_out=True)
    return make_trainer(folder, peft.get_peft_model(make_model(), config), **arguments)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("make", [seq2seq_trainer, lora_trainer])
def test_other_trainers_and_models_resume_exactly(tmp_path, make):
    options = {"optim": "lean_adamw", "optim_args": "state=int4, placement=cpu, embedding_state=int8, cpu_threads=1"}
    unbroken, resumed = (make(tmp_path / run, **options) for run in "ab")
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert "int4" in {tensor.format for tensor in resumed.optimizer.optimizer.memory().tensors}
    assert_same(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


@pytest.mark.usefixtures("registered")
def test_embedding_state_leaves_the_groups_alone_so_any_run_resumes_under_it(tmp_path):
    def embedding_and_matrix(trainer):
        formats = {tensor.shape: tensor.format for tensor in trainer.optimizer.optimizer.memory().tensors}
        return formats[128, 64], formats[64, 192]

    make_trainer(tmp_path, optim="adamw_torch").train()
    for optim_args, expected in ((None, ("int8", "int8")), ("embedding_state=fp32", ("fp32", "int8"))):
        trainer = make_trainer(tmp_path / "next", optim="adamw_8bit", optim_args=optim_args)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
        assert embedding_and_matrix(trainer) == expected
        assert {entry["step"].item() for entry in trainer.optimizer.state.values()} == {6}


@pytest.mark.parametrize("optim", ["adamw_4bit", leanadam.AdamW4bitConfig(amsgrad=True)])
def test_the_route_with_no_patching_trains_as_the_name_does(tmp_path, optim):
    model, arguments = (
        make_model(),
        make_arguments(tmp_path, optim_args="amsgrad=1" if isinstance(optim, str) else None),
    )
    choice = leanadam_hf.optimizer_cls_and_kwargs(optim, arguments)
    unpatched = transformers.Trainer(model, arguments, train_dataset=rows(), optimizer_cls_and_kwargs=choice)
    unpatched.train()
    leanadam_hf.register()
    try:
        by_name = make_trainer(tmp_path, optim="adamw_4bit", optim_args="amsgrad=true")
        by_name.train()
    finally:
        leanadam_hf.unregister()
    assert_same(snapshot(unpatched.optimizer), snapshot(by_name.optimizer))


@pytest.mark.usefixtures("registered")
def test_several_processes_read_the_state_onto_the_host(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, optim="adamw_swap")
    trainer.train()
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    monkeypatch.setattr(transformers.TrainingArguments, "device", torch.device("meta"))  # which could not be loaded
    trainer._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-3"))
    assert {entry["step"].item() for entry in trainer.optimizer.state.values()} == {3}


@pytest.mark.parametrize("name", ["adamw_8bit", "adamw_compressed", "cpu_adam"])
def test_a_plain_accelerate_loop_resumes_exactly(tmp_path, name):
    def run(first):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), make_model().bfloat16()
        model, optimizer = accelerator.prepare(model, leanadam.VARIANTS[name].config().build(model.parameters()))
        if first:
            accelerator.load_state(tmp_path)
        for index, row in list(enumerate(rows()))[first:8]:
            if index == 4 and not first:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(row["input_ids"][None], labels=row["labels"][None]).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        assert {entry["step"].item() for entry in optimizer.state.values()} == {4}
        return snapshot(optimizer)

    assert_same(run(0), run(4))


SCRIPT = """
import os, sys
assert "torch" not in sys.modules  # so what the script sets up first still counts
import torch, transformers
from support.hf_runs import make_model, rows
from support.training import snapshot

(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
for name, checkpoint in (("unbroken", None), ("resumed", f"{arguments.output_dir}/checkpoint-2")):
    trainer = transformers.Trainer(make_model(), arguments, train_dataset=rows())
    trainer.train(resume_from_checkpoint=checkpoint)
    torch.save(snapshot(trainer.optimizer), f"{arguments.output_dir}/{name}{os.environ['RANK']}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.full
def test_an_unmodified_script_runs_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher += " --local-addr 127.0.0.1"
    flags = "--optim lean_adamw --optim_args state=int4 --max_steps 4 --save_steps 2 --use_cpu"
    flags += " --ddp_backend gloo --report_to none"
    script = ("-m", "leanadam_hf", tmp_path / "train.py", "--output_dir", tmp_path)
    run_python(*launcher.split(), *script, *flags.split(), GLOO_SOCKET_IFNAME="lo")
    first, *others = (torch.load(tmp_path / f"{name}{rank}.pt") for name in ("unbroken", "resumed") for rank in (0, 1))
    assert first["param_groups"][0]["state"] == "int4"
    for other in others:
        assert_same(other, first)


def test_the_runner_names_a_missing_script(tmp_path):
    from leanadam_hf.__main__ import main

    with pytest.raises(SystemExit, match="no script"):
        main([str(tmp_path / "missing.py")])


def test_all_of_the_above_on_transformers_4():
    """But for what the version of transformers plays little part in, and takes long."""
    folder = Path(sys.prefix) / "transformers-4"
    path = os.pathsep.join(map(str, (folder, ROOT / "tests")))
    script = (
        "import sys, pytest, transformers; assert transformers.__version__ < '5'; sys.exit(pytest.main(sys.argv[1:]))"
    )
    selection = "not transformers_4 and not torchrun and not accelerate_loop"
    files = (__file__, Path(__file__).with_name("test_take_over.py"))
    environment = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " passed" in run_python("-c", script, *files, "-qp", "no:cacheprovider", "-k", selection, **environment)
