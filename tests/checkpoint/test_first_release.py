"""What the first release stored, other than plain state dicts: each file opens whole and goes on training."""

import copy
import pickle

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import leanadam
from support import first_release as programs
from support.first_release import FILES, contents, sample, take_step
from support.lightning_runs import make_trainer
from support.training import assert_same, make_params, params_of, relative_error, snapshot

EXPECTED = torch.load(FILES / "expected.pt")

pytestmark = pytest.mark.filterwarnings("ignore:.*OMP_NUM_THREADS=1", "ignore:torch's Adam has neither")


@pytest.fixture(autouse=True)
def _offload_into_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_whole(found, name):
    """Groups may have gained keys since."""
    expected = EXPECTED[name]["contents"]
    pairs = zip(found["param_groups"], expected["param_groups"], strict=True)
    assert found | {"param_groups": [{key: group[key] for key in saved} for group, saved in pairs]} == expected


def assert_went_on(optimizer, before, name):
    """As the first release did, apart from rounding: encoders and arithmetic may change."""
    assert relative_error(sample(optimizer) - before, EXPECTED[name]["movement"]) < 0.03
    assert contents(optimizer)["codings"] == EXPECTED[name]["later_codings"]


@pytest.mark.parametrize("name", programs.OPTIMIZERS)
def test_a_pickled_optimizer(name):
    optimizer = torch.load(FILES / f"{name}.pickle", weights_only=False)
    twin = programs.make_optimizer(name)
    assert type(optimizer) is type(twin)
    assert_whole(contents(optimizer), name)

    # A twin that is built with the same options today shows whether the pickle's options still take effect.
    for param, saved in zip(params_of(twin), params_of(optimizer), strict=True):
        param.data.copy_(saved)
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    before = sample(optimizer)
    for each in (optimizer, twin):
        programs.loss_of(params_of(each), 2).backward()
        assert (type(params_of(each)[0].grad) is not torch.Tensor) == ("gradients" in programs.OPTIMIZERS[name][2])
        each.step()
    assert_went_on(optimizer, before, name)
    assert_same(snapshot(optimizer), snapshot(twin))
    assert optimizer.grad_norm == twin.grad_norm
    for each in (optimizer, twin):
        each.add_param_group({"params": make_params(torch.bfloat16)})
    assert optimizer.state_dict()["param_groups"] == twin.state_dict()["param_groups"]
    assert str(optimizer.memory()) == str(twin.memory())


@pytest.mark.parametrize("name", programs.CONFIGS)
def test_a_pickled_config(name):
    config = pickle.loads((FILES / "configs.pickle").read_bytes())[name]
    assert config == getattr(leanadam, name)(**programs.SHARED, **programs.CONFIGS[name])
    assert config.keywords().items() >= EXPECTED["configs"][name].items()
    optimizer = config.build(programs.make_weights(torch.float32))
    before = sample(optimizer)
    take_step(optimizer, 0)
    assert (sample(optimizer) != before).float().mean() > 0.95


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint():
    model, optimizer = programs.make_dcp_run()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FILES / "dcp")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_whole(contents(optimizer), "dcp")
    before = sample(optimizer)
    take_step(optimizer, 2)
    assert_went_on(optimizer, before, "dcp")


def test_a_lightning_checkpoint_with_a_config():
    class CheckTheLoad(lightning.Callback):
        def on_train_start(self, trainer, module):
            assert_whole(contents(trainer.optimizers[0]), "lightning")
            self.before = sample(trainer.optimizers[0])

    module = programs.make_lightning_class().load_from_checkpoint(FILES / "lightning.ckpt", weights_only=True)
    assert module.hparams.config == leanadam.AdamW8bitConfig(**EXPECTED["lightning"]["config"])
    trainer = make_trainer(callbacks=[check := CheckTheLoad()])
    trainer.fit(module, ckpt_path=FILES / "lightning.ckpt", weights_only=True)
    assert trainer.global_step == 4
    assert_went_on(trainer.optimizers[0], check.before, "lightning")
