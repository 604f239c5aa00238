import dataclasses

import pytest
import torch

import leanadam
from support.training import make_params

TYPED = [
    "lr=1e-4, betas=(0.9, 0.95), amsgrad=true, weights=kahan, max_grad_norm=none",
    "LR = 0.0001 ,Betas = [.9,.95] , AMSGRAD=1,weights='Kahan',",
    "\ufefflr=1E-4\r\n\r\nbetas=0.9 0.95 # slower\r\namsgrad=Yes\r\nweights=KAHAN\r\n",
    "--lr=1e-4 --betas=0.9,0.95; amsgrad=on; weights=\u201ckahan\u201d; max-grad-norm=None",
    {"lr": "1e-4", "betas": [0.9, "0.95"], " Amsgrad": True, "weights": " kahan "},
]


def group_of(optimizer):
    return {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}


@pytest.mark.parametrize("variant", leanadam.VARIANTS.values(), ids=leanadam.VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_config_has_its_optimizers_defaults_and_is_public(variant, dtype):
    config, params = variant.config(), make_params(dtype)[:2]
    assert group_of(config.build(params)) == group_of(config.optimizer_class(params))
    assert {variant.config.__name__, config.optimizer_class.__name__} <= set(leanadam.__all__)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("AdamW8bit", {}, {"state": "int8", "block_size": 256, "weight_decay": 0.01, "decoupled_weight_decay": True}),
        ("Adam8bit", {}, {"state": "int8", "weight_decay": 0, "decoupled_weight_decay": False, "weights": "auto"}),
        ("AdamW4bit", {"bf16_stochastic_round": False}, {"state": "int4", "block_size": 128, "weights": "nearest"}),
        ("Adam4bit", {"bf16_stochastic_round": True}, {"state": "int4", "weight_decay": 0, "weights": "stochastic"}),
        ("AdamWFp8", {"foreach": True, "fused": True}, {"state": "fp8", "block_size": 256, "weight_decay": 0.01}),
        ("AdamFp8", {"weights": " Exact"}, {"state": "fp8", "weight_decay": 0, "weights": "exact"}),
        ("AdamWCompressed", {}, {"state": "lossless_bf16", "weight_decay": 0.01}),
        ("AdamWCompressed", {"state": "lossless"}, {"state": "lossless"}),
        ("AdamWScale", {}, {"state": "bf16", "eps": 1e-6, "weight_decay": 0, "weights": "auto", "rule": "rms_scaled"}),
        ("AdamWScale", {"kahan_sum": True, "use_state_dtype": torch.float16}, {"state": "fp16", "weights": "kahan"}),
        (
            "AdamWScale",
            {"use_state_dtype": "float32", "correct_bias": False},
            {"state": "fp32", "bias_correction": False},
        ),
    ],
)
def test_what_a_preset_stands_for(name, options, expected):
    assert expected.items() <= group_of(getattr(leanadam, name)(make_params(torch.bfloat16), **options)).items()


@pytest.mark.parametrize(
    ("name", "states"), [("AdamWCompressed", ["lossless_bf16", "lossless"]), ("AdamWScale", ["bf16", "fp32"])]
)
def test_the_default_state_follows_each_groups_dtypes(name, states):
    mixed = [*make_params(torch.bfloat16), *make_params()]
    groups = [
        {"params": iter(make_params(torch.float16))},
        {"params": mixed},
        {"params": make_params(torch.bfloat16), "state": "int8"},
    ]
    assert [group["state"] for group in getattr(leanadam, name)(groups).param_groups] == [*states, "int8"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW8bit", {"state": "int4"}),
        ("AdamW8bit", {"bf16_stochastic_round": False, "weights": "stochastic"}),
        ("AdamW8bit", {"decoupled_weight_decay": False}),
        ("AdamWCompressed", {"state": "int8"}),
        ("AdamWScale", {"kahan_sum": True, "weights": "exact"}),
        ("AdamWScale", {"use_state_dtype": torch.bfloat16, "state": "int8"}),
        ("AdamWScale", {"use_state_dtype": torch.int8}),
        ("AdamWScale", {"correct_bias": False, "bias_correction": True}),
    ],
)
def test_conflicting_keywords_are_refused(name, options):
    with pytest.raises(ValueError, match=r"conflicts|always decouples|Choose from"):
        getattr(leanadam, name)(make_params(), **options)


@pytest.mark.parametrize("typed", TYPED)
def test_options_as_people_type_them_equal_clean_ones(typed):
    clean = leanadam.AdamW8bitConfig(lr=1e-4, betas=(0.9, 0.95), amsgrad=True, weights="kahan")
    assert leanadam.AdamW8bitConfig.parse(typed) == clean


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("blocksize=64", "Did you mean 'block_size'"),
        ("weights=kahn", "Did you mean 'kahan'"),
        ("amsgrad", "key=value"),
        ("amsgrad=maybe", "Invalid amsgrad"),
        ("lr=1e-3, lr=1e-4", "twice"),
        ("lr=0,001", "not a number"),
        ("lr=__import__('os').getpid()", "not a number"),
        ("seed=1.5", "not an integer"),
        ("betas=0.9", "two numbers"),
        ("eps=-1", "epsilon"),
    ],
)
def test_bad_text_is_refused_with_the_cause(typed, message):
    with pytest.raises(ValueError, match=message):
        leanadam.AdamW8bitConfig.parse(typed)


def test_adam8bit_says_once_that_its_decay_is_not_that_of_bitsandbytes_namesake(caplog):
    leanadam.presets._mention_l2_decay.cache_clear()
    leanadam.Adam8bit(make_params())
    leanadam.Adam8bit(make_params(), weight_decay=0.1, decoupled_weight_decay=True)
    leanadam.Adam8bitConfig(weight_decay=0.1)
    assert not caplog.messages
    for _ in range(2):
        leanadam.Adam8bit([{"params": make_params(), "weight_decay": 0.1}])
    (line,) = caplog.messages
    assert "use AdamW8bit or leanadam_bnb.optim.Adam8bit" in line
