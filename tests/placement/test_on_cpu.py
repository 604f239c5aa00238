"""The placements with parameters that are on the CPU already, and real files."""

import copy
import errno
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import leanadam
from benchmarks.memory import peak_growth
from leanadam import _native
from leanadam.backends import NativeBackend
from leanadam.placement import host_memory
from support.training import assert_same, give_gradients, make_params, params_of, snapshot, train

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped_files(folder):
    return {
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    }


@pytest.mark.parametrize("placement", ["swap", "cpu", "disk"])
@pytest.mark.parametrize("state", ["fp32", "int4"])
def test_the_kernel_works_on_the_parameters_themselves_to_the_same_bits(tmp_path, monkeypatch, placement, state):
    options = {"state": state, "weights": "kahan", "amsgrad": True}
    expected = snapshot(train(leanadam.AdamW(make_params(torch.bfloat16), **options), 2))
    seen, prepare = set(), NativeBackend.prepare

    def watched(backend, rule, works):
        seen.update(work.weights.untyped_storage().data_ptr() for work in works)
        return prepare(backend, rule, works)

    monkeypatch.setattr(NativeBackend, "prepare", watched)
    monkeypatch.setattr("leanadam.placement.disk._WINDOW", 12_000)
    options |= {"offload_dir": tmp_path} if placement == "disk" else {}
    optimizer = train(leanadam.AdamW(make_params(torch.bfloat16), placement=placement, **options), 2)
    assert_same(snapshot(optimizer), expected)
    assert seen == {param.data_ptr() for param in params_of(optimizer)}
    assert (optimizer.memory().disk_bytes > 0) == (placement == "disk")


def test_cpu_adam_takes_fairseqs_arguments():
    optimizer = leanadam.CPUAdam(make_params(torch.bfloat16), 0.1, False, (0.8, 0.9), 1e-6, 0.2, True)
    group = optimizer.param_groups[0]
    keys = ("lr", "bias_correction", "betas", "eps", "weight_decay", "state", "decoupled_weight_decay")
    assert [group[key] for key in keys] == [0.1, False, (0.8, 0.9), 1e-6, 0.2, "fp16", True]
    assert optimizer.memory().tensors[0].weights == "exact"


def test_one_thread_from_a_launcher_is_mentioned_and_can_be_raised(monkeypatch, threads):
    threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    with pytest.warns(RuntimeWarning, match="one thread.*cpu_threads=8"):
        leanadam.CPUAdam(make_params())
    counts, step = set(), _native.step
    monkeypatch.setattr(_native, "step", lambda context, *rest: counts.add(context[1]) or step(context, *rest))
    train(leanadam.CPUAdam(make_params(), cpu_threads=3), 1)
    assert (counts, torch.get_num_threads()) == ({3}, 1)


@pytest.mark.parametrize("factory", [leanadam.CPUAdam, leanadam.AdamWSwap])
@pytest.mark.parametrize(
    "files",
    [
        {"meminfo": "MemTotal: 9999 kB\nMemAvailable:   50 kB"},
        {
            "memory.max": "81200",
            "memory.current": "40000",
            "memory.stat": "anon 1\nactive_file 4000\ninactive_file 6000",
        },
        {"memory/memory.limit_in_bytes": "91200", "memory/memory.usage_in_bytes": "40000", "memory.max": "max"},
    ],
    ids=["system", "cgroup 2", "cgroup 1"],
)
def test_host_memory_is_checked_before_it_is_taken(tmp_path, monkeypatch, factory, files):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    optimizer = factory(make_params())
    with pytest.raises(MemoryError, match=r"needs 74\.9 kB.*51\.2 kB is available.*disk"):
        train(optimizer, 1)
    assert not optimizer.state
    assert_same(params_of(optimizer), make_params())

    monkeypatch.setenv("LEANADAM_HOST_MEMORY_CHECK", "of")
    with pytest.raises(ValueError, match=r"LEANADAM_HOST_MEMORY_CHECK.*off"):
        train(optimizer, 1)
    monkeypatch.setenv("LEANADAM_HOST_MEMORY_CHECK", " OFF")
    assert_same(params_of(train(optimizer, 1)), params_of(train(factory(make_params()), 1)))


@pytest.mark.parametrize("fault", ["full", "full by quota", "not a folder"])
def test_a_bad_disk_is_reported_before_any_weight_changes(tmp_path, monkeypatch, fault):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    if fault == "full":
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif fault == "full by quota":
        monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    else:
        (tmp_path / "state").touch()
    optimizer = leanadam.AdamW(make_params(), placement="disk", offload_dir=tmp_path / "state")
    with pytest.raises(OSError, match=r"Can't put 7\d\.\d kB.*state: (only 1.0 kB is free|Disk quota|File exists)"):
        train(optimizer, 1)
    assert not optimizer.state
    assert_same(params_of(optimizer), make_params())


@linux_only
def test_each_optimizer_has_its_own_file_which_goes_with_it(tmp_path):
    first, second = (
        train(leanadam.AdamW(make_params(), placement="disk", offload_dir=tmp_path / "new"), 1) for _ in range(2)
    )
    files = mapped_files(tmp_path)
    for _ in range(2):
        first.load_state_dict(first.state_dict())
        first.load_state_dict(snapshot(second))
    assert mapped_files(tmp_path) == files
    twin = train(copy.deepcopy(first), 1)
    assert len(mapped_files(tmp_path)) == 3
    assert not list((tmp_path / "new").iterdir())
    del first, second, twin
    gc.collect()
    assert not mapped_files(tmp_path)


@linux_only
def test_state_on_disk_does_not_stay_in_memory(tmp_path):
    train(leanadam.AdamW(make_params()), 1)
    param = torch.nn.Parameter(torch.ones(5000, 8000, dtype=torch.bfloat16))  # 320 MB of state
    param.grad = torch.ones_like(param)
    optimizer = leanadam.AdamW([param], placement="disk", offload_dir=tmp_path)
    assert peak_growth(lambda: (optimizer.step(), optimizer.step())) < 100e6
    assert optimizer.moments(param)[0].unique().tolist() == [pytest.approx(0.19)]


def test_state_that_was_swapped_for_ordinary_memory_is_not_dropped(tmp_path):
    (param,) = params = make_params(shapes=[(300, 300)])
    optimizer = train(leanadam.AdamW(params, placement="disk", offload_dir=tmp_path), 1)
    stored = optimizer.state[param]["exp_avg_sq"]
    stored.data = stored.clone()
    give_gradients(params, 1)
    optimizer.step()
    assert (stored > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "nvme"}, "Choose from"),
        ({"placement": "disk"}, "needs offload_dir"),
        ({"offload_dir": "state"}, "is for placement='disk'"),
        ({"placement": "cpu", "state_keys": ["exp_avg"]}, "is for placement='swap'"),
        ({"placement": "swap", "state_keys": ["exp_avg_sqr"]}, "Did you mean 'exp_avg_sq'"),
        ({"placement": "swap", "buffer_bytes": 256}, "buffer_bytes"),
        ({"placement": "swap", "mem_fraction_static": 80}, "mem_fraction_static"),
        ({"cpu_threads": 0}, "cpu_threads"),
    ],
    ids=str,
)
def test_a_bad_placement_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        leanadam.AdamW(make_params(), **options)


def test_placement_options_parse_as_typed():
    config = leanadam.AdamWSwapConfig.parse("buffer_bytes=64 MiB, state_keys=('exp_avg', 'exp_avg_sq'), cpu_threads=4")
    assert (config.buffer_bytes, config.state_keys, config.cpu_threads) == (2**26, ("exp_avg", "exp_avg_sq"), 4)
    assert (
        leanadam.AdamWConfig.parse("placement=Disk, offload_dir='/Fast Disk/run 1'").offload_dir == "/Fast Disk/run 1"
    )
