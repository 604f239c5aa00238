"""The trainers group for Muon by themselves. Their own suites train and resume it, as they do every variant."""

import pytest
import transformers

import leanadam
import leanadam_hf
import leanadam_lightning
from support.hf_runs import make_arguments, make_model, rows
from support.networks import make_network


@pytest.mark.parametrize("passes_model", [False, True])
def test_hugging_faces_arguments_reach_both_rules(tmp_path, passes_model):
    options = {"learning_rate": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.25}
    model, args = make_model(), make_arguments(tmp_path, optim_args="momentum=0.5, embedding_state=fp32", **options)
    args.optim_args = args.optim_args if passes_model else "momentum=0.5"
    choice = leanadam_hf.optimizer_cls_and_kwargs("muon_8bit", args, model if passes_model else None)
    optimizer = transformers.Trainer(
        model, args, train_dataset=rows(), optimizer_cls_and_kwargs=choice
    ).create_optimizer()
    keys = ("rule", "lr", "weight_decay", "eps", "betas", "momentum", "adjust_lr_fn")
    assert [[len(group["params"]), *map(group.get, keys)] for group in optimizer.param_groups] == [
        [4, "muon", 0.5, 0.25, 1e-7, None, 0.5, "match_rms_adamw"],
        [2, "adam", 0.5, 0.25, 1e-3, (0.9, 0.9), None, None],
        [10, "adam", 0.5, 0.0, 1e-3, (0.9, 0.9), None, None],
    ]
    assert optimizer.memory().tensors[4].format == ("fp32" if passes_model else "int8")


@pytest.mark.parametrize(("asked", "expected"), [(None, "match_rms_adamw"), ("original", "original")])
def test_lightning_keeps_its_groups_without_decay(asked, expected):
    built = leanadam_lightning.configure_optimizers(make_network(), leanadam.MuonConfig(adjust_lr_fn=asked))
    keys = ("rule", "weight_decay", "adjust_lr_fn")
    assert [[len(group["params"]), *map(group.get, keys)] for group in built["optimizer"].param_groups] == [
        [1, "muon", 0.1, expected],
        [1, "adam", 0.1, None],
        [4, "adam", 0.0, None],
    ]
