"""The emulator finds the faults that it is there for, and its instructions agree with torch."""

import os
import sys

import numpy as np
import pytest
import torch

if sys.platform != "linux" or "LEANADAM_TEST_DEVICE" in os.environ:
    pytest.skip("runs on CPU tensors, under Linux", allow_module_level=True)


import triton
import triton.language as tl

from support.emulator import RECORD, KernelFault, UnknownInstruction
from support.emulator.kernel import Kernel
from support.emulator.memory import Memory
from support.training import assert_same, randn


@triton.jit
def scale(table, target, length, factor, SLACK: tl.constexpr):
    """Reads through an address in a table, and promises that it is aligned."""
    source = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.float32)), 16)
    offsets = tl.program_id(0) * 512 + tl.arange(0, 512)
    values = tl.load(source + offsets, mask=offsets < length + SLACK)
    tl.store(target + offsets, values * factor, mask=offsets < length)


def scaled(source, slack=0):
    target = torch.empty_like(source)
    scale[(2,)](torch.tensor([source.data_ptr()]), target, len(source), 1.5, slack)
    return target


def test_a_right_kernel_runs():
    source = randn(1008, 0)
    assert_same(scaled(source), source * 1.5)


def test_a_wrong_mask_is_caught_even_inside_a_larger_storage():
    with pytest.raises(KernelFault, match=r"scale, program 1: address .* out of bounds, at `.*ld\.global"):
        scaled(randn(2000, 0)[:1008], slack=16)


def test_a_misaligned_load_is_caught():
    with pytest.raises(KernelFault, match=r"misaligned .*ld\.global\.v4"):
        scaled(randn(1009, 0)[1:])


def test_a_freed_tensor_is_out_of_bounds():
    target, source = torch.empty(1008), randn(1008, 0)
    table = torch.tensor([source.data_ptr()])
    del source
    with pytest.raises(KernelFault, match="out of bounds"):
        scale[(2,)](table, target, 1008, 1.5, 0)


def run(body, warps=1):
    """Each thread's %r1 after some PTX. %r0 starts as the thread's number."""
    ptx = f""".entry k(.param .u64 out) {{ .reg .b32 %r<9>; .reg .b64 %rd<2>; .reg .pred %p<2>;
        mov.u32 %r0, %tid.x; {body}
        ld.param.b64 %rd0, [out]; mad.wide.u32 %rd1, %r0, 4, %rd0; st.global.b32 [%rd1], %r1; }}"""
    memory, out = Memory(), torch.zeros(32 * warps, dtype=torch.int32)
    Kernel(ptx, warps, 256).run((1, 1, 1), np.uint64(memory.address_of(out)).tobytes(), memory.snapshot()[0])
    return out.numpy().view(np.uint32).tolist()


@pytest.mark.parametrize("body", ["sin.approx.f32 %r1, %r0;", "add.rz.f32 %r1, %r0, %r0;", "mov.u32 %r1, %clock;"])
def test_what_it_does_not_know_is_an_error(body):
    with pytest.raises(UnknownInstruction):
        run(body)


def test_lanes_that_part_meet_again_and_a_barrier_among_them_is_a_fault():
    parting = "mov.b32 %r2, 1; setp.lt.u32 %p0, %r0, 5; @%p0 bra few; back: redux.sync.add.s32 %r1, %r2, -1; bra end;"
    assert run(f"{parting} few: mov.b32 %r2, 100; bra back; end:") == [527] * 32
    with pytest.raises(KernelFault, match="diverged"):
        run(f"{parting} few: bar.sync 0; bra back; end:")


def test_a_missing_barrier_shows():
    exchange = "shl.b32 %r2, %r0, 2; st.shared.b32 [%r2], %r0; {} xor.b32 %r2, %r2, 128; ld.shared.b32 %r1, [%r2];"
    expected = [thread ^ 32 for thread in range(64)]
    assert run(exchange.format("bar.sync 0;"), warps=2) == expected
    assert run(exchange.format(""), warps=2) != expected


def test_instructions_that_torch_has_no_twin_for():
    expected = {
        "prmt.b32 %r1, 0x33228100, 0x77665544, 0x7942": 0x77FF4422,
        "lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
        "bfe.s32 %r1, 0xA50, 8, 4": 2**32 - 6,
        "bfi.b32 %r1, 0x1A, 0xFFFF, 4, 4": 0xFFAF,
        "shf.l.wrap.b32 %r1, 0x80000000, 1, 33": 3,
        "shl.b32 %r1, 1, 32": 0,
        "mul.hi.s32 %r1, -2, 3": 2**32 - 1,
        "max.u16x2 %r1, 0x00090001, 0x00028000": 0x00098000,
        "min.f32 %r1, 0f00000000, 0f80000000": 2**31,
        "add.rn.f32 %r1, 0fFFC00001, 0f00000000": 2**31 - 1,
        "add.rn.ftz.f32 %r1, 0f00000001, 0f00000001": 0,
        "cvt.rzi.s32.f32 %r1, 0f7F800000": 2**31 - 1,
        "shfl.sync.down.b32 %r1, %r0, 3, 31, -1": 3,
        "shfl.sync.up.b32 %r1, %r0, 3, 0, -1": 0,
    }
    assert {text: run(f"{text};")[0] for text in expected} == expected


@triton.jit
def mixture(source, indices, gathered, doubled, rounded, roots):
    offsets = tl.arange(0, 256)
    values = tl.load(source + offsets)
    tl.store(gathered + offsets, tl.cumsum(tl.gather((values * 100).to(tl.int32), tl.load(indices + offsets), 0), 0))
    tl.store(doubled + offsets, tl.log(tl.exp(values.to(tl.float64)) + 1) / 3)
    tl.store(rounded + offsets, values.to(tl.bfloat16))
    tl.store(roots + offsets, tl.sqrt(tl.abs(values)))


def test_gathers_scans_fp64_and_inexact_roots(monkeypatch):
    source, indices = randn(256, 0), torch.arange(256, dtype=torch.int32) * 77 % 256
    results = [torch.empty(256, dtype=dtype) for dtype in (torch.int32, torch.float64, torch.bfloat16, torch.float32)]
    mixture[(1,)](source, indices, *results)
    exact = source.abs().double().sqrt().float()
    assert_same(results[0], (source * 100).int()[indices].cumsum(0).int())
    torch.testing.assert_close(results[1], (source.double().exp() + 1).log() / 3, rtol=1e-14, atol=0)
    assert_same(results[2:], [source.bfloat16(), exact])

    monkeypatch.setattr(RECORD, "inexact", True)
    mixture[(1,)](source, indices, *results)
    assert set((results[3].view(torch.int32) - exact.view(torch.int32)).tolist()) == {-1, 0, 1}
