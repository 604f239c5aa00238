"""Replaces a checkpoint of one 8-bit matrix with its moments, as decoded by a Triton kernel."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def mix(key, value):
    z = key + (value.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def decode(first, second, scales, counter, exp_avg, exp_avg_sq, columns, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = block * BLOCK + tl.arange(0, BLOCK)
    index, inside = row * columns + column, column < columns
    scales += 2 * (row * tl.num_programs(1) + block)
    peak, packed = tl.load(scales).to(tl.float32, bitcast=True), tl.load(scales + 1)
    scale = (((packed >> 20) & 0xFFF) << 19).to(tl.float32, bitcast=True)

    key = tl.zeros([BLOCK], tl.uint64)
    for part in tl.static_range(4):
        key = mix(key, tl.load(counter + part))
    hashed = mix(key, index >> 8)
    dither = ((hashed + (index & 255).to(tl.uint64) * (hashed >> 32)) & 0xFFFFFF).to(tl.int32)

    code = tl.load(second + index, mask=inside).to(tl.int32)
    ratio = 0x3F800000 - (255 - code) * (packed & 0xFFFFF)
    root = ((ratio >> 1) + 0x1FC00000).to(tl.float32, bitcast=True)
    value = ((tl.load(first + index, mask=inside).to(tl.int32) << 24) | dither).to(tl.float32) * (scale / 16777216.0)
    tl.store(exp_avg + index, tl.where(code == 0, 0.0, value * root), mask=inside)
    tl.store(exp_avg_sq + index, tl.where(code == 0, 0.0, ratio.to(tl.float32, bitcast=True) * peak), mask=inside)


if __name__ == "__main__":
    checkpoint = torch.load(sys.argv[1])
    entry = checkpoint["state"][0]
    codes = entry["exp_avg_int8"], entry["exp_avg_sq_int8"]
    counter = torch.tensor([checkpoint["param_groups"][0]["seed"], entry["stream"], int(entry["step"]), 1])
    moments = [torch.empty(codes[0].shape) for _ in range(2)]
    decode[entry["scales"].shape[:2]](
        *codes, entry["scales"], counter, *moments, codes[0].shape[1], entry["block_size"]
    )
    torch.save(moments, sys.argv[1])
