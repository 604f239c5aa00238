"""What each instruction means, after NVIDIA's "Parallel Thread Execution ISA". To add one, add a line to `_table`.

A meaning is a C expression for one lane. Its sources are `a`, `b`, `c` and `d`. `k` counts the results, if there are
several, and `source(n)` is the nth source in all lanes. The helpers that it may call are in machine.h.
"""

import re
from typing import NamedTuple

from support.emulator.parser import UnknownInstruction

FLOWS = {"bra": "branch", "bra.uni": "branch", "ret": "return", "bar.sync": "barrier", "barrier.sync": "barrier"}

_INT, _FLOAT = r"[bsu](?:8|16|32|64)", r"(?:f16|bf16|f32|f64)"
_ANY = rf"(?:{_INT}|{_FLOAT}|pred)"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "min": "<", "max": ">"}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_APPROXIMATE = {"div": "a / b", "rcp": "1 / a", "sqrt": "__builtin_sqrtf(a)", "rsqrt": "1 / __builtin_sqrt(a)"}
_APPROXIMATE |= {"ex2": "__builtin_exp2(a)", "lg2": "__builtin_log2(a)"}


class Meaning(NamedTuple):
    result: str | None
    """The type of the results."""
    sources: list
    """Their types, in order."""
    expression: str
    before: str = ""
    """Statements that run once for the warp."""
    whole_warp: bool = False


def bits(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def _raw(kind):
    """Moving a float must not change its NaNs."""
    return kind if kind[0] in "sp" else f"u{bits(kind)}"


def _wide(kind):
    return f"{kind[0]}{2 * bits(kind)}"


def _same(kind, count, expression):
    return Meaning(kind, [kind] * count, expression)


def _combined(operation, left, right):
    applied = f"({left} {_OPERATORS[operation]} {right})"
    return f"({applied} ? {left} : {right})" if operation in ("min", "max") else applied


def _float_extreme(operation, keeps_nan, kind):
    tie = f"__builtin_copysign(1, a) {_OPERATORS[operation]} 0 ? a : b"
    unordered = "a + b" if keeps_nan else "a != a ? b : a"
    return _same(kind, 2, f"a != a || b != b ? ({unordered}) : a == b ? ({tie}) : {_combined(operation, 'a', 'b')}")


def _product(operation, part, kind):
    result = _wide(kind) if part == "wide" else kind
    product = "(u64)a * b" if part == "lo" else f"(({_wide(kind)})a * b >> {bits(kind) if part == 'hi' else 0})"
    adds = operation == "mad"
    return Meaning(result, [kind, kind, *[result] * adds], product + " + c" * adds)


def _shift(operation, kind):
    width, operator = bits(kind), "<<" if operation == "shl" else ">>"
    beyond = f"a >> {width - 1}" if (operation, kind[0]) == ("shr", "s") else "0"
    return Meaning(kind, [kind, "u32"], f"b >= {width} ? {beyond} : a {operator} b")


def _funnel_shift(direction, mode):
    count = "(c & 31)" if mode == "wrap" else "(c < 32 ? c : 32)"
    return _same("u32", 3, "((u64)b << 32 | a)" + (f" << {count} >> 32" if direction == "l" else f" >> {count}"))


def _comparison(relation, or_unordered, kind):
    holds, unordered = _combined(relation, "a", "b"), "(a != a || b != b)"
    return Meaning("pred", [kind] * 2, f"{holds} || {unordered}" if or_unordered else f"{holds} && !{unordered}")


def _float_to_integer(rounding, target, kind):
    limit = 2 ** (bits(target) - (target[0] == "s"))
    least = -limit if target[0] == "s" else 0
    rounded = f"({target})__builtin_{_ROUNDINGS[rounding]}(a)"
    ends = f"a <= {least}.0 ? ({target}){least % 2**64}ull : a >= {limit - 1}.0 ? ({target}){limit - 1}ull"
    return Meaning(target, [kind], f"a != a ? 0 : {ends} : {rounded}")


def _move(kind, sizes):
    """Also packs a vector into a register, and unpacks one."""
    results, sources = sizes
    width = bits(kind) // max(sizes)
    if results > 1:
        return Meaning(f"u{width}", [kind], f"a >> k * {width}")
    if sources == 1:
        return _same(_raw(kind), 1, "a")
    parts = (f"(u64){name} << {width * number}" for number, name in enumerate("abcd"[:sources]))
    return Meaning(kind, [f"u{width}"] * sources, " | ".join(parts))


def _point(space, width, lanes="lanes"):
    return f"point_{space}(m, source(0), source(1)[0], {width}, {lanes});"


def _access(operation, space, count, kind):
    kind, count = _raw(kind), int(count or 1)
    place, before = f"(({kind} *)m->at[lane])", _point(space, count * bits(kind) // 8)
    if operation == "ld":
        return Meaning(kind, ["u64"] * 2, f"{place}[k]", before)
    stores = (f"{place}[{number}] = source({2 + number})[lane]" for number in range(count))
    return Meaning(None, ["u64"] * (2 + count), ", ".join(stores), before)


def _atomic(returns, space, operation, kind):
    update = "c" if operation == "exch" else _combined(operation, "old", "c")
    name = kind if kind[0] == "f" else _raw(kind)
    expression = f"({{ {name} *place = ({name} *)m->at[lane], old = *place; *place = {update}; old; }})"
    return Meaning(kind if returns else None, ["u64", "u64", kind], expression, _point(space, bits(kind) // 8))


def _matrix(operation, count, transposed):
    """Eight lanes point to the rows of each 8 x 8 matrix of 16-bit values, and each lane holds two of its values."""
    before = _point("shared", 16, f"low_bits({8 * int(count)})")

    def place(matrix, half):
        row, column = ("lane / 4", f"lane % 4 * 2 + {half}")[:: -1 if transposed else 1]
        return f"((u16 *)m->at[8 * {matrix} + {row}])[{column}]"

    if operation == "ld":
        return Meaning("u32", ["u64"] * 2, f"{place('k', 0)} | (u32){place('k', 1)} << 16", before, whole_warp=True)
    stores = (f"{place(k, half)} = source({2 + k})[lane] >> {16 * half}" for k in range(int(count)) for half in (0, 1))
    return Meaning(None, ["u64"] * (2 + int(count)), ", ".join(stores), before, whole_warp=True)


def _members(number):
    return f"if ((u32)source({number})[0] != ALL_LANES) m->fault = PART_OF_A_WARP;"


def _shuffle(mode):
    other = {"up": "lane - step", "down": "lane + step", "bfly": "lane ^ step", "idx": "first | (step & ~group)"}[mode]
    expression = f"""({{
        s32 step = b & 31, group = c >> 8 & 31, first = lane & group, edge = first | (c & 31 & ~group), other = {other};
        source(0)[other {">=" if mode == "up" else "<="} edge ? other : lane];
    }})"""
    return Meaning("u32", ["u32"] * 4, expression, _members(3), whole_warp=True)


def _across_lanes(result, kind, first, following):
    before = f"{_members(1)} {result} total = {first}; EACH_LANE {{ {kind} a = source(0)[lane]; total = {following}; }}"
    return Meaning(result, [kind, "u32"], "total", before, whole_warp=True)


def _reduction(operation, kind):
    kind = _raw(kind)
    first = "0" if operation in ("add", "xor") else "source(0)[0]"
    return _across_lanes(kind, kind, first, _combined(operation, "total", "a"))


def _table(sizes):
    """For each pattern, a function from its groups to the meaning."""
    return {
        # Integers and bits
        rf"(add|sub|and|or|xor|min|max)\.({_INT}|pred)": lambda op, t: _same(t, 2, _combined(op, "a", "b")),
        rf"(mul|mad)\.(lo|hi|wide)\.({_INT})": _product,
        rf"div\.({_INT})": lambda t: _same(t, 2, f"b == 0 ? -1 : {int(t[0] == 's')} && b == -1 ? -a : a / b"),
        rf"rem\.({_INT})": lambda t: _same(t, 2, f"b == 0 ? -1 : {int(t[0] == 's')} && b == -1 ? 0 : a % b"),
        rf"not\.({_INT}|pred)": lambda t: _same(t, 1, "~a"),
        rf"neg\.({_INT}|{_FLOAT})": lambda t: _same(t, 1, "-a"),
        rf"abs\.({_INT})": lambda t: _same(t, 1, "a < 0 ? -a : a"),
        rf"(shl|shr)\.({_INT})": _shift,
        r"shf\.([lr])\.(wrap|clamp)\.b32": _funnel_shift,
        rf"popc\.({_INT})": lambda t: Meaning("u32", [t], "__builtin_popcountll(a)"),
        rf"clz\.({_INT})": lambda t: Meaning("u32", [t], f"(a ? __builtin_clzll(a) : 64) - {64 - bits(t)}"),
        rf"bfe\.({_INT})": lambda t: Meaning(t, [t, "u8", "u8"], f"field(a, b, c, {bits(t)}, {int(t[0] == 's')})"),
        rf"bfi\.({_INT})": lambda t: Meaning(
            t, [t, t, "u8", "u8"], "c > 63 ? b : b ^ ((a ^ b >> c) & low_bits(d)) << c"
        ),
        r"prmt\.b32": lambda: _same("u32", 3, " | ".join(f"permuted(a, b, c, {byte})" for byte in range(4))),
        r"lop3\.b32": lambda: _same("u32", 4, "looked_up(a, b, c, d)"),
        # Floats
        rf"(add|sub|mul)(?:\.rn)?\.({_FLOAT})": lambda op, t: _same(t, 2, _combined(op, "a", "b")),
        r"div\.rn\.(f32|f64)": lambda t: _same(t, 2, "a / b"),
        r"rcp\.(?:rn|approx(?=\.f64))\.(f32|f64)": lambda t: _same(t, 1, "1 / a"),
        r"sqrt\.rn\.(f32|f64)": lambda t: _same(t, 1, "__builtin_sqrt(a)"),
        r"fma\.rn\.(f32|f64)": lambda t: _same(t, 3, f"__builtin_fma{'f' * (t == 'f32')}(a, b, c)"),
        rf"({'|'.join(_APPROXIMATE)})\.(?:approx|full)\.f32": lambda op: _same(
            "f32", 1 + (op == "div"), f"roughly(inexact, {_APPROXIMATE[op]})"
        ),
        rf"(min|max)(\.NaN)?\.({_FLOAT})": _float_extreme,
        rf"abs\.({_FLOAT})": lambda t: _same(t, 1, "__builtin_fabs(a)"),
        r"copysign\.(f32|f64)": lambda t: _same(t, 2, "__builtin_copysign(b, a)"),
        # Comparisons and conversions
        rf"setp\.(eq|ne|lt|le|gt|ge)(u)?\.({_ANY})": _comparison,
        rf"setp\.nan\.({_FLOAT})": lambda t: Meaning("pred", [t, t], "a != a || b != b"),
        rf"setp\.num\.({_FLOAT})": lambda t: Meaning("pred", [t, t], "a == a && b == b"),
        rf"selp\.({_ANY})": lambda t: Meaning(_raw(t), [_raw(t), _raw(t), "pred"], "c ? a : b"),
        rf"mov\.({_ANY})": lambda t: _move(t, sizes),
        r"cvta\.(?:to\.)?global\.u64": lambda: _same("u64", 1, "a"),
        rf"cvt\.({_INT})\.({_INT})": lambda target, t: Meaning(target, [t], "a"),
        rf"cvt(?:\.rn)?\.(f32|f64)\.({_INT}|{_FLOAT})": lambda target, t: Meaning(target, [t], "a"),
        r"cvt\.rn\.(f16|bf16)\.(f32|f16|bf16|[su]8|[su]16)": lambda target, t: Meaning(target, [t], "a"),
        r"cvt\.rn\.(f16|bf16)x2\.f32": lambda t: Meaning("u32", ["f32"] * 2, f"bits_{t}(a) << 16 | bits_{t}(b)"),
        r"cvt\.sat\.f32\.f32": lambda: _same("f32", 1, "a > 1 ? 1 : a > 0 ? a : 0"),
        rf"cvt\.(r[nzmp]i)\.({_INT})\.({_FLOAT})": _float_to_integer,
        rf"cvt\.(r[nzmp]i)\.({_FLOAT})\.\2": lambda mode, t: _same(t, 1, f"__builtin_{_ROUNDINGS[mode]}(a)"),
        # Memory
        rf"(ld|st)\.(global|shared|param)(?:\.v([24]))?\.({_ANY})": _access,
        rf"(?:(atom)|red)\.(global|shared)\.(add|min|max|and|or|xor|exch)\.({_INT}|f32|f64)": _atomic,
        r"(ld|st)matrix\.sync\.aligned\.(?:m8n8\.)?x([124])(?:\.m8n8)?(\.trans)?\.shared\.b16": _matrix,
        # Across a warp
        r"shfl\.sync\.(up|down|bfly|idx)\.b32": _shuffle,
        r"redux\.sync\.(add|min|max|and|or|xor)\.([bsu]32)": _reduction,
        r"vote\.sync\.ballot\.b32": lambda: _across_lanes("u32", "pred", "0", "total | (a & 1) << lane"),
        r"vote\.sync\.any\.pred": lambda: _across_lanes("pred", "pred", "0", "total | a"),
        r"vote\.sync\.all\.pred": lambda: _across_lanes("pred", "pred", "1", "total & a"),
        r"bar\.warp\.sync": lambda: Meaning(None, ["u32"], "0", _members(0), whole_warp=True),
    }


def meaning_of(opcode, sizes):
    """`None` if there is none."""
    for pattern, define in _table(sizes).items():
        if match := re.fullmatch(pattern, opcode):
            return define(*match.groups())
    return None


def to_c(form, name):
    """The C function for a form of instruction, and whether it needs the whole warp."""
    opcode, flushes = form.opcode.replace(".ftz", ""), ".ftz" in form.opcode
    is_pair = opcode.endswith("16x2") and opcode.startswith(("add", "sub", "mul", "min", "max", "neg", "abs"))
    meaning = meaning_of(opcode.removesuffix("x2") if is_pair else opcode, form.sizes)
    results = form.sizes[0] if meaning and meaning.result else 0
    if not meaning or results + len(meaning.sources) != sum(form.sizes) or (flushes and ".f16" in opcode):
        raise UnknownInstruction(f"the emulator doesn't know {form.opcode}: add it to {__file__}")

    def evaluated(shift):
        reads = (
            f"{_c_type(kind)} {letter} = {_read(kind, f's{number}[lane] >> {shift}', flushes)};"
            for number, (letter, kind) in enumerate(zip("abcd", meaning.sources, strict=False))
        )
        return f"({{ {' '.join(reads)} {_written(meaning.result, meaning.expression, flushes)}; }})"

    value = f"(u16){evaluated(0)} | (u32)(u16){evaluated(16)} << 16" if is_pair else evaluated(0)
    pointers = "".join(f"const u64 *s{number} = source({number}); " for number in range(len(meaning.sources)))
    code = f"""
        #define source(number) registers[operands[{results} + number]]
        void {name}(Machine *m, Register *registers, const s32 *operands, u32 lanes) {{
            {pointers} u32 inexact = m->inexact; u64 out[{max(results, 1)}][LANES];
            {meaning.before}
            for (int k = 0; k < {max(results, 1)}; k++) EACH_LANE out[k][lane] = {value};
            for (int k = 0; k < {results}; k++) write(registers[operands[k]], out[k], lanes);
        }}
        #undef source
    """
    return code, meaning.whole_warp


def _c_type(kind):
    return re.sub(r"^b(?=\d)", "u", kind)


def _read(kind, register, flushes):
    if "f" not in kind:
        return f"({register}) & 1" if kind == "pred" else register
    return f"flushed(read_f32({register}))" if flushes and kind == "f32" else f"read_{kind}({register})"


def _written(kind, expression, flushes):
    if kind is None or "f" not in kind:
        return f"(u64)({_c_type(kind or 'u64')})({expression})"
    return f"bits_f32(flushed({expression}))" if flushes and kind == "f32" else f"bits_{kind}({expression})"
