import shutil
import struct
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import leanadam
from leanadam import _native, backends
from leanadam.formats import FORMATS
from support.cases import build
from support.training import ROOT, assert_same, give_gradients, make_params, params_of, run_python, snapshot, train


def request(**changes):
    """The description and the tensors that the backend gives the kernel for one 8-bit parameter."""
    codes = torch.zeros(2, 300, dtype=torch.uint8)
    fields = {"weights": torch.ones(2, 300), "grad": torch.ones(2, 300), "first": codes, "second": codes.clone()}
    fields |= {"scales": torch.zeros(2, 2, 2, dtype=torch.int32), "format": 3, "buffers": 1, "mode": 0}
    fields |= {"block_size": 256, "columns": 300, "seed": 0, "stream": 0, "start": 0, "row_gap": 0, "row": 0}
    values = tuple((fields | changes).values())
    return struct.pack("16q", *values[5:], False, *[0] * 5), values[:5]


def run(*requests, rule="adam", scalars=(1, 0.1, 1, 1, 0, 0.9, 0.1, 0.999, 0.03, 1e-8)):
    descriptions, tensors = zip(*requests, strict=True)
    rows = torch.tensor([scalars], dtype=torch.float64), torch.zeros(1, dtype=torch.int64)
    _native.step(("baseline", 1, False, torch.Tensor), rule, b"".join(descriptions), list(tensors), *rows, None)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "changes",
    [
        {"grad": torch.ones(599)},
        {"grad": torch.ones(600, dtype=torch.float64)},
        {"grad": torch.ones(1).expand(600)},
        {"weights": torch.ones(300, 2).t()},
        {"weights": torch.ones(600, dtype=torch.bfloat16)},
        {"weights": "text"},
        {"first": torch.zeros(599, dtype=torch.uint8)},
        {"first": [torch.zeros(600, dtype=torch.uint8)]},
        {"second": torch.zeros(600, dtype=torch.int8)},
        {"second": lambda: freed(torch.zeros(600, dtype=torch.uint8))},
        {"scales": torch.zeros(3, 2, dtype=torch.int32)},
        {"format": 1},
        {"format": 99},
        {"mode": 3},
        {"buffers": 2},
        {"row": 1},
        {"row": -1},
        {"block_size": 0},
        {"block_size": 4096},
        {"columns": 0},
        {"columns": 7},
        {"columns": 600},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_one_bad_request_stops_the_batch_before_any_write(changes):
    good, bad = request(), request(**{key: value() if callable(value) else value for key, value in changes.items()})
    with pytest.raises(ValueError, match="kernel refuses"):
        run(good, bad)
    weights = good[1][0]
    assert (weights == 1).all()
    run(good)
    assert (weights < 1).all()


@pytest.mark.parametrize("change", [{"rule": "no such rule"}, {"scalars": (1, 0.1, 1)}], ids=["rule", "scalars"])
def test_a_rule_that_is_not_the_kernels_is_refused(change):
    with pytest.raises(ValueError, match="kernel refuses"):
        run(request(), **change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state", FORMATS)
def test_the_fast_loops_and_the_guarded_ones_give_torchs_bits(state, dtype):
    """Rows that fill whole vectors, with and without short blocks, and ragged ones. Some are far from usual."""

    def trained(backend):
        params = make_params(dtype, [(12, 2048), (40, 576), (60, 96), (20, 301)])
        optimizer = build(leanadam.AdamW, params, backend, state=state)
        for step in range(3):
            give_gradients(params, step)
            for param in params:
                param.grad[3], param.grad[5, ::7] = 0, 0
                param.grad[7, 5], param.grad[8, 70] = 1e-9, 1e-9 if step else 1e9
                param.grad[10] *= torch.logspace(-6, 0, param.shape[1]).to(dtype)
            optimizer.step()
        return snapshot(optimizer), params_of(optimizer)

    expected = trained("torch")
    for isa in _native.instruction_sets():
        assert_same(trained(f"native:{isa}"), expected)


def test_state_whose_storage_has_moved_is_followed():
    expected, optimizer = (train(leanadam.AdamW(make_params(), state="fp32"), 2) for _ in range(2))
    for entry in optimizer.state.values():
        entry["exp_avg"].share_memory_()
    assert_same(snapshot(train(optimizer, 2)), snapshot(train(expected, 2)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the address space")
def test_a_forked_child_steps_on_threads_and_a_step_out_of_memory_changes_nothing():
    outcomes = run_python(Path(__file__).parents[1] / "support/forked_steps.py", MALLOC_MMAP_THRESHOLD_="16384").split()
    assert outcomes[0] == "stepped"
    assert set(outcomes[1:]) == {"unchanged", "stepped"}


@pytest.mark.parametrize("state", ["int8", "lossless"])
def test_capsules_serve_a_torch_without_the_c_interface(state, monkeypatch):
    expected = snapshot(train(leanadam.AdamWScale(make_params(), state=state), 2))
    monkeypatch.setattr(backends.native, "_TENSOR_CLASS", None)
    assert_same(snapshot(train(leanadam.AdamWScale(make_params(), state=state), 2)), expected)


def test_other_threads_run_during_a_step():
    param = torch.nn.Parameter(torch.ones(2**24))
    param.grad = torch.ones_like(param)
    ends, done, seen_halfway = param.detach().numpy()[:: 2**24 - 1], threading.Event(), []

    def watch():
        while not (done.is_set() or seen_halfway):
            first, last = ends.tolist()  # in one call, so under one hold of the GIL
            seen_halfway.extend([True] * (first != last))

    optimizer, watcher = leanadam.AdamW8bit([param], weight_decay=0.5), threading.Thread(target=watch)
    optimizer.param_groups[0]["state"] = "fp32"
    watcher.start()
    for _ in range(50):
        if not seen_halfway:
            optimizer.step()
    done.set()
    watcher.join()
    assert seen_halfway


def test_the_kernel_gets_torchs_thread_count(threads, monkeypatch):
    counts, step = [], _native.step
    monkeypatch.setattr(_native, "step", lambda context, *rest: counts.append(context[1]) or step(context, *rest))
    optimizer = leanadam.AdamW8bit(make_params())
    for count in (1, 3):
        threads(count)
        train(optimizer, 1)
    assert list(dict.fromkeys(counts)) == [1, 3]


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_the_environment_forces_an_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("LEANADAM_ISA", f" {isa.upper()} ")
    assert leanadam.AdamW8bit(make_params()).memory().tensors[0].backend == f"native ({isa})"


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("LEANADAM_ISA", "avx1024")
    with pytest.raises(ValueError, match=r"LEANADAM_ISA.*baseline"):
        leanadam.AdamW8bit(make_params())


def test_without_the_kernel_it_trains_alike_and_warns_once(monkeypatch):
    expected = params_of(train(leanadam.AdamW8bit(make_params()), 2))
    monkeypatch.setitem(sys.modules, "leanadam._native", None)
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="'torch' backend.*compiler") as warned:
        optimizers = [train(leanadam.AdamW8bit(make_params()), 2) for _ in range(2)]
    assert len(warned) == 1
    assert optimizers[0].memory().tensors[0].backend == "torch"
    assert_same(params_of(optimizers[0]), expected)
    with pytest.raises(RuntimeError, match="not available"):
        leanadam.AdamW8bit(make_params(), backend="native")


def test_the_package_installs_and_trains_with_no_compiler(tmp_path):
    run_python("-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, ROOT, CXX="no-such-compiler")
    script = """
import sys, warnings
sys.path[:0] = sys.argv[1:]
import torch, leanadam
from support.training import make_params, train
with warnings.catch_warnings(record=True) as warned:
    print(leanadam.__file__, train(leanadam.AdamW8bit(make_params()), 2).memory())
print(*(each.message for each in warned))
"""
    # -S leaves out the editable install's import hook.
    output = run_python("-S", "-c", script, tmp_path, sysconfig.get_path("purelib"))
    assert str(tmp_path) in output
    assert "int8 state, backend torch" in output
    assert output.count("native kernel is not available") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_the_kernel_links_against_neither_torch_nor_openmp():
    needed = subprocess.run(["ldd", _native.__file__], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed
    assert not any(name in needed for name in ("libtorch", "libc10", "omp."))


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_damaged_state_trips_no_sanitizer(tmp_path):
    compiler, best = shutil.which("g++"), _native.instruction_sets()[0]
    common = [compiler, "-std=c++20", "-O0", "-w", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    isa_flags = {"avx512": ["-march=skylake-avx512"], "avx2": ["-march=haswell"], "baseline": []}
    units = {isa: ["kernel.cpp", f"-DLEANADAM_KERNEL={isa}_kernel", *isa_flags[isa]] for isa in {best, "baseline"}}
    units["module"] = ["module.cpp", f"-DLEANADAM_HAS_{best.upper()}", f"-I{sysconfig.get_path('include')}"]

    def compile_unit(name):
        subprocess.run([*common, "-c", *units[name], "-o", tmp_path / f"{name}.o"], cwd=ROOT / "core/csrc", check=True)
        return tmp_path / f"{name}.o"

    with ThreadPoolExecutor() as pool:
        subprocess.run([*common, "-shared", *pool.map(compile_unit, units), "-o", tmp_path / "_native.so"], check=True)
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    script = Path(__file__).parents[1] / "support/damage_kernel.py"
    output = run_python(script, tmp_path / "_native.so", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    stepped, refused = map(int, output.split())
    assert stepped > 100
    assert refused > 20
