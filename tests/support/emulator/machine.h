/* What the scheduler and the instructions share. Every register is 64 bits wide, and has a value for each lane. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef unsigned __int128 u128;
typedef __int128 s128;
typedef float f32, f16, bf16; /* the short floats are widened when read, and rounded when written */
typedef double f64;
typedef u32 pred;

enum { LANES = 32, ALL_LANES = 0xffffffffu, MOST_OPERANDS = 12 };
typedef u64 Register[LANES];

/* kernel.py has these in the same order. */
enum Fault { NONE, MISALIGNED, OUT_OF_BOUNDS, DIVERGENT, PART_OF_A_WARP, ENDLESS };
enum Flow { PLAIN, WHOLE_WARP, BARRIER, BRANCH, RETURN };

typedef struct {
    u64 start, end;
} Span;

typedef struct {
    const Span *spans; /* of global memory: sorted by start, and each end is the largest so far */
    u64 span_count;
    u8 *shared;
    u64 shared_bytes;
    u64 *parameters;
    u64 inexact; /* whether approximate instructions err */
    u64 executed, fault, fault_address, fault_instruction, fault_program;
    Span recent;
    u8 *at[LANES];  /* where the current instruction's lanes point */
    u64 nowhere[4]; /* where idle lanes point */
} Machine;

typedef struct {
    void (*run)(Machine *, Register *, const s32 *operands, u32 lanes);
    s32 flow, guard, negated, target;
    s32 operands[MOST_OPERANDS];
} Instruction;

#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define INLINE static inline __attribute__((always_inline))
#define CAST(From, To, value) (((union { From from; To to; }){.from = (value)}).to)

void write_lanes(u64 *target, const u64 *values, u32 lanes);
void point_global(Machine *, const u64 *base, s64 offset, u64 width, u32 lanes);
void point_shared(Machine *, const u64 *base, s64 offset, u64 width, u32 lanes);
void point_param(Machine *, const u64 *base, s64 offset, u64 width, u32 lanes);

INLINE void write(u64 *target, const u64 *values, u32 lanes) {
    if (lanes == ALL_LANES) __builtin_memcpy(target, values, sizeof(Register));
    else write_lanes(target, values, lanes);
}

/* A GPU's arithmetic gives one NaN, with all bits set but the sign. */
INLINE f32 read_f32(u64 bits) { return CAST(u32, f32, bits); }
INLINE f64 read_f64(u64 bits) { return CAST(u64, f64, bits); }
INLINE f32 read_f16(u64 bits) { return CAST(u16, _Float16, bits); }
INLINE f32 read_bf16(u64 bits) { return read_f32(bits << 16); }
INLINE u64 bits_f32(f32 x) { return x != x ? 0x7fffffff : CAST(f32, u32, x); }
INLINE u64 bits_f64(f64 x) { return CAST(f64, u64, x); }
INLINE u64 bits_f16(f32 x) { return x != x ? 0x7fff : CAST(_Float16, u16, x); }
INLINE u64 bits_bf16(f32 x) {
    u32 bits = CAST(f32, u32, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE f32 flushed(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

/* The right result, or under `inexact` at times its neighbour. */
INLINE f32 roughly(u32 inexact, f32 x) {
    u32 bits = CAST(f32, u32, x), hash = bits * 2654435761u, exponent = bits >> 23 & 255;
    return read_f32(bits + (inexact && exponent > 1 && exponent < 254 ? (hash >> 31) - (hash >> 30 & 1) : 0));
}

INLINE u32 permuted(u32 low, u32 high, u32 selector, int byte) {
    u32 choice = selector >> 4 * byte, value = ((u64)high << 32 | low) >> 8 * (choice & 7) & 255;
    return (choice & 8 ? (value >> 7) * 255 : value) << 8 * byte;
}

INLINE u32 looked_up(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

INLINE u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

INLINE u64 field(u64 value, u32 start, u32 length, u32 width, int is_signed) {
    u32 inside = start >= width ? 0 : length < width - start ? length : width - start;
    u32 top = start + length > width ? width - 1 : start + length - 1;
    u64 fill = is_signed && length && value >> (top & 63) & 1 ? ~low_bits(inside) : 0;
    return (value >> (start & 63) & low_bits(inside)) | fill;
}
