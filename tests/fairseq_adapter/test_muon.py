import pytest
import torch

import fairseq_fully_sharded
from support.fairscale_on_cpu import fairscale_on_cpu
from support.fairseq_runs import outcome, train
from support.ranks import on_ranks
from support.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

BACKENDS = {"ddp": "pytorch_ddp", "legacy": "legacy_ddp", "zero": "legacy_ddp --zero-sharding os"}


def two_ranks(data, folder):
    for name, backend in BACKENDS.items():
        flags = f"--optimizer muon_8bit --adam-eps 1e-4 --ddp-backend {backend} --distributed-backend gloo"
        train(data, folder / name, flags)
        torch.distributed.barrier()
        train(data, folder / name / "resumed", flags, resume_from=folder / name)


@pytest.mark.full
def test_each_replicating_backend_resumes_and_zero_sharding_changes_no_bit(data, tmp_path):
    on_ranks(2, two_ranks, data, tmp_path, join_group=False)
    for name in BACKENDS:
        assert_same(outcome(tmp_path / name / "resumed")["model"], outcome(tmp_path / name)["model"], name)
    assert_same(outcome(tmp_path / "zero")["model"], outcome(tmp_path / "legacy")["model"])


def test_fully_sharded_is_refused(data, tmp_path):
    with fairscale_on_cpu(), pytest.raises(ValueError, match="needs whole matrices"):
        train(data, tmp_path, f"{fairseq_fully_sharded.SHARDING} --optimizer muon_8bit")
