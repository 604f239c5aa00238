"""The file behind `placement="disk"`: its descriptors, its space, and forked children."""

import os
import sys
from pathlib import Path

import pytest
import torch

import leanadam
from support.training import assert_same, make_params, params_of, snapshot, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def open_files(folder):
    return [each for each in Path("/proc/self/fd").iterdir() if each.is_symlink() and str(folder) in os.readlink(each)]


def on_disk(folder, params=None, **options):
    return leanadam.AdamW(params or make_params(), placement="disk", offload_dir=folder, cpu_threads=1, **options)


def test_state_that_arrives_at_many_steps_takes_one_descriptor(tmp_path):
    optimizer = on_disk(tmp_path, params := make_params(shapes=[(8, 8)] * 30))
    for param in params:
        optimizer.zero_grad()
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert len(open_files(tmp_path)) == 1
    assert {optimizer.moments(param)[0].max().item() for param in params} == {torch.tensor(0.1).item()}


def test_the_space_of_state_that_has_gone_is_given_back(tmp_path):
    optimizer = train(on_disk(tmp_path, make_params(shapes=[(512, 512)] * 4)), 1)
    (file,) = open_files(tmp_path)

    def megabytes():
        return round(file.stat().st_blocks * 512 / 2**20, 1)

    kept = optimizer.moments(params_of(optimizer)[2])
    assert megabytes() == 8
    del optimizer.state[params_of(optimizer)[1]], optimizer.state[params_of(optimizer)[3]]
    assert megabytes() == 4
    assert_same(optimizer.moments(params_of(optimizer)[2]), kept)
    for state in ("int8", "fp32", "bf16"):
        optimizer.param_groups[0]["state"] = state
        train(optimizer, 1)
    assert megabytes() == 4


def in_a_child(action, meanwhile=lambda: None):
    """Whether `action` returned. It starts once the parent has done what it does `meanwhile`."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.read(reader, 1)
            action()
            status = 0
        finally:
            os._exit(status)
    meanwhile()
    os.write(writer, b".")
    os.close(reader), os.close(writer)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_steps_and_edits_its_own_copy(tmp_path, threads):
    threads(1)  # torch's own threads don't survive a fork
    optimizer, twin = (train(on_disk(tmp_path, weights="exact"), 2) for _ in range(2))
    before = snapshot(optimizer)

    def edit_and_step(each):
        each.state[params_of(each)[0]]["exp_avg"].zero_()
        return snapshot(train(each, 2, first=2))

    expected = edit_and_step(twin)
    assert in_a_child(lambda: assert_same(edit_and_step(optimizer), expected))
    assert in_a_child(optimizer.state.clear)
    assert_same(snapshot(optimizer), before)


def test_a_child_is_told_if_its_parent_has_stepped_since(tmp_path, threads):
    threads(1)
    optimizer = train(on_disk(tmp_path), 1)

    def save():
        with pytest.raises(RuntimeError, match="since the fork"):
            optimizer.state_dict()

    assert in_a_child(save, meanwhile=optimizer.step)
