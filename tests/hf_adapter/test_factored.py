import pytest
import transformers

import leanadam_hf
from support.hf_runs import make_trainer
from support.training import relative_error


@pytest.fixture(autouse=True)
def registered():
    leanadam_hf.register()
    yield
    leanadam_hf.unregister()


def make_model():
    transformers.set_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    )


def test_a_run_of_torchs_adamw_switches_midway_and_keeps_its_embedding_whole(tmp_path):
    theirs = make_trainer(tmp_path / "a", make_model(), optim="adamw_torch", weight_decay=0.1)
    ours = make_trainer(tmp_path / "b", make_model(), optim="adamw_factored", weight_decay=0.1)
    theirs.train()
    ours.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    optimizer = ours.optimizer.optimizer
    formats = {each.shape: each.format for each in optimizer.memory().tensors}
    assert [formats[shape] for shape in ((300, 64), (64, 256), (256, 64))] == ["int4", "factored_int4", "factored_int4"]
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {6}
    halfway = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "a/checkpoint-3")
    start, *ends = (model.transformer.h[0].mlp.c_fc.weight for model in (halfway, ours.model, theirs.model))
    assert relative_error(*(end - start for end in ends)) < 0.4
