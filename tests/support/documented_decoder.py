"""A decoder written from docs/formats.md alone, in NumPy, to hold the page and the library to each other."""

import math

import ml_dtypes
import numpy as np
import torch

FP32, FP64, INT8, INT4, FP8, FP16, BF16, LOSSLESS, LOSSLESS_BF16 = range(1, 10)
SIGNED_FP32, SIGNED_FP64, SIGNED_BF16, SIGNED_INT8 = range(10, 14)
FACTORED = dict(zip(range(18, 22), ("fp32", "bf16", "int8", "int4"), strict=True))
PAGE = 2**18


def mix(key, value):
    z = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def word(seed, stream, step, use, index):
    hashed = mix(mix(mix(mix(mix(0, seed), stream), step), use), index // 256)
    return (hashed + index % 256 * (hashed >> 32)) % 2**32


def as_float(bits):
    return bits.astype(np.uint32).view(np.float32)


def integers(tensor, dtype=np.uint8):
    return np.frombuffer(tensor.contiguous().numpy().tobytes(), dtype).astype(np.int64)


def decode(entry, shape, seed):
    """The moments by name, flat."""
    if entry["format"] in FACTORED:
        return _decode_factored(entry, shape, seed)
    if entry["format"] in (SIGNED_FP32, SIGNED_FP64, SIGNED_BF16):
        return {"exp_avg": entry["exp_avg"].float().numpy().ravel()}
    if entry["format"] == SIGNED_INT8:
        return {"exp_avg": _decode_signed(entry, shape)}
    names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if any(key.startswith("max_") for key in entry) else [])]
    if entry["format"] in (FP32, FP64, BF16):
        return {name: entry[name].float().numpy().ravel() for name in names}
    if entry["format"] in (LOSSLESS, LOSSLESS_BF16):
        return _decode_lossless(entry, names, math.prod(shape))
    return _decode_blocks(entry, names, shape, seed)


def _block_of_each_element(entry, shape):
    size, block = math.prod(shape), entry["block_size"]
    columns = math.prod(shape[1:]) if block > 1 and math.prod(shape[1:]) >= 64 else size
    index = np.arange(size)
    return index // columns * -(-columns // block) + index % columns // block


def _decode_signed(entry, shape):
    scale, shift = integers(entry["exp_avg_scales"], "<u4").reshape(-1, 2)[_block_of_each_element(entry, shape)].T
    sign, k = divmod(integers(entry["exp_avg_int8"]), 128)
    magnitude = (as_float(0x3F800000 + (k << shift)) - 1) * as_float(scale)
    return np.where(sign == 1, -magnitude, magnitude)


def _decode_factored(entry, shape, seed):
    rows, columns, total = (entry[f"exp_avg_sq_{name}"].numpy() for name in ("rows", "columns", "total"))
    moments = {"exp_avg_sq": (rows / np.maximum(total, np.float32(2**-126)) * columns).ravel()}
    state, block = FACTORED[entry["format"]], entry["block_size"]
    stored = entry[f"exp_avg_factored_{state}"]
    if state in ("fp32", "bf16"):
        return moments | {"exp_avg": stored.float().numpy().ravel()}
    width = shape[-1] if shape[-2] >= 16 and shape[-1] >= 64 else math.prod(shape[1:])
    row, column = divmod(np.arange(math.prod(shape)), width)
    code = integers(stored)
    if state == "int4" and block > 1:
        code = code[row * -(-width // 2) + column // 2] >> 4 * (column % 2) & 15
    dither = np.array([word(seed, entry["stream"], int(entry["step"]), 1, i) % 2**24 for i in range(len(code))])
    value = (code - (8 if state == "int4" else 128) - 0.5 + dither / 2**24).astype(np.float32)
    steps = entry["exp_avg_steps"].float().numpy().ravel()[row * -(-width // block) + column // block]
    root = np.broadcast_to(as_float((columns.view(np.uint32) >> 1) + 0x1FC00000), shape).ravel()
    return moments | {"exp_avg": np.where(code == 0, 0, value * steps * root)}


def _decode_blocks(entry, names, shape, seed):
    kind, size, block_of = entry["format"], math.prod(shape), _block_of_each_element(entry, shape)
    suffix = {INT8: "int8", INT4: "int4", FP8: "fp8", FP16: "fp16"}[kind]

    def codes(name):
        return integers(entry[f"{name}_{suffix}"], "<u2" if kind == FP16 else np.uint8)

    def squares(code, scales, coding):
        peak, packed = integers(scales, "<u4").reshape(-1, 2)[block_of].T
        gap = packed % 2**20
        if coding in (INT8, INT4):
            ratio = as_float(0x3F800000 - ((255 - code) * gap if coding == INT8 else (15 - code) * 16 * gap))
        else:
            half = (code << 7 if coding == FP8 else code).astype(np.uint16).view(np.float16)
            ratio = half.astype(np.float32) / 2**15
        return np.where(code == 0, 0, ratio * as_float(peak)), ratio, as_float(packed >> 20 << 19)

    first, second = divmod(integers(entry["moments_int4"]), 16) if kind == INT4 else map(codes, names[:2])
    exp_avg_sq, ratio, scale = squares(second, entry["scales"], kind)
    if kind in (INT8, INT4):
        levels = 256 if kind == INT8 else 16
        dither = np.array([word(seed, entry["stream"], int(entry["step"]), 1, i) % 2**24 for i in range(size)])
        value = (np.where(first < levels // 2, first, first - levels) + dither / 2**24).astype(np.float32)
    elif kind == FP8:
        value = first.astype(np.uint8).view(ml_dtypes.float8_e3m4).astype(np.float32)
    else:
        value = first.astype(np.uint16).view(np.float16).astype(np.float32)
    root = as_float((ratio.view(np.uint32) >> 1) + 0x1FC00000)
    moments = {"exp_avg": np.where(second == 0, 0, value * scale * root), "exp_avg_sq": exp_avg_sq}
    for name in names[2:]:
        moments[name] = squares(codes(name), entry[f"{name}_scales"], INT8 if kind == INT4 else kind)[0]
    return moments


def unpack_page(page, size):
    chunks = -(-size // 256)
    headers, body = iter(page[: 8 * chunks]), iter(page[8 * chunks :])

    def sixteen(source, width):
        halves = [[next(source) for _ in range(width)] for _ in range(2)]
        return [sum((plane >> j & 1) << k for k, plane in enumerate(half)) for half in halves for j in range(8)]

    symbols = []
    for _ in range(chunks):
        top, offset_width, widths = next(headers), next(headers), sixteen(headers, 3)
        distances = [sixteen(body, 8 if width == 7 else width) for width in widths]
        for offset, group in zip(sixteen(body, offset_width), distances, strict=True):
            symbols += [(top - offset - distance) % 256 for distance in group]
    assert next(body, None) is None
    return symbols[:size]


def _decode_lossless(entry, names, size):
    def symbols(name):
        pages = entry[f"{name}_high"]
        if isinstance(pages, torch.Tensor):
            return integers(pages)
        return np.concatenate([unpack_page(page.tolist(), min(PAGE, size - PAGE * i)) for i, page in enumerate(pages)])

    moments = {}
    for name in names:
        high = symbols(name) if name == "exp_avg_sq" else (symbols(name) + symbols("exp_avg_sq")) % 256
        middle = integers(entry[f"{name}_middle"])
        low = integers(entry[f"{name}_low"], "<u2") if entry["format"] == LOSSLESS else 0
        upper = (
            (middle >> 7) << 31 | high << 23 | (middle % 128) << 16 if name == "exp_avg" else high << 24 | middle << 16
        )
        moments[name] = as_float(upper | low)
    return moments
