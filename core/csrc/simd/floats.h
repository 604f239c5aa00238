// bf16 and fp16 in memory, and rounding to narrower floats. Mirrors floats.py.
#pragma once

#include <type_traits>

#include "../run/job.h"
#include "loops.h"

namespace leanadam {
namespace {

constexpr int32_t kOne = 0x3F800000, kInfinity = 0x7F800000, kMagnitude = 0x7FFFFFFF, kSign = INT32_MIN;
constexpr int32_t kOctave = 1 << 23;

constexpr int32_t power_of_two_bits(int exponent) { return kOne + exponent * kOctave; }
INLINE Floats with_sign_of(Floats magnitude, Ints sign) { return from_bits(to_bits(magnitude) | (sign & kSign)); }

// `x` where `values` is positive and finite, and zero elsewhere. The addition lets one comparison test both.
template <class Vector>
INLINE Vector where_positive(Floats values, Vector x) {
  return wrapping_add(to_bits(values), splat(kMagnitude)) < INT32_MIN + kInfinity - 1 ? x : Vector{};
}

// Adding to a NaN's pattern could turn it into a number, so it is replaced by one that is safe to add to.
INLINE Ints add_to_bits(Floats x, Ints addend) { return x == x ? wrapping_add(to_bits(x), addend) : splat(0x7FC00000); }

// These two return bit patterns whose upper halves are the bf16 values.
INLINE Ints round_to_bf16(Floats x, Ints noise) { return add_to_bits(x, noise); }
INLINE Ints round_to_bf16(Floats x) { return round_to_bf16(x, ((to_bits(x) >> 16) & 1) + 0x7FFF); }

// A narrow IEEE-style float, subnormals included. `noise` has `kDropped` bits.
template <int kExponentBits, int kMantissaBits>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissaBits, kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int32_t kLeastNormal = power_of_two_bits(1 - kBias), kRebias = power_of_two_bits(-kBias);
  static constexpr double kGreatest = (2 - 1.0 / (1 << kMantissaBits)) * (1 << kBias);

  static INLINE Floats round(Floats x, Ints noise) {
    return x == x ? unfold(wrapping_add(doubled_fold(x) - kOctave, noise) & -(1 << kDropped), to_bits(x)) : x;
  }
  static INLINE Ints encode(Floats x, Ints noise) {
    const Ints magnitude = wrapping_add(doubled_fold(x), noise - (kRebias + kOctave)) >> kDropped;
    return magnitude | ((to_bits(x) >> 31) & (1 << kSignBit));
  }
  static INLINE Floats decode(Ints codes) {
    return unfold(((codes & ((1 << kSignBit) - 1)) << kDropped) + kRebias, shift_left(codes, 31 - kSignBit));
  }

 private:
  // Subnormals move up into the lowest normal octave, where their patterns are linear. Magnitudes order as their
  // patterns do.
  static INLINE Ints doubled_fold(Floats x) {
    return to_bits(abs(x) + from_bits(greatest(to_bits(abs(x)), splat(kLeastNormal))));
  }
  static INLINE Floats unfold(Ints bits, Ints sign) {
    const Floats folded = from_bits(bits);
    return with_sign_of(from_bits(least(bits, to_bits(folded + folded - from_bits(kLeastNormal)))), sign);
  }
};
using Half = SmallFloat<5, 10>;

// The three element types of weights and gradients. A 16-bit `write` rounds to nearest, and returns what it wrote.

struct F32 {
  using Element = float;
  static constexpr Dtype kDtype = Dtype::F32;
  static INLINE Floats read(const float* p, auto lanes) { return load(p, lanes); }
  static INLINE void write(float* p, Floats x, auto lanes) { store(p, x, lanes); }
};

struct BF16 {
  using Element = uint16_t;
  static constexpr Dtype kDtype = Dtype::BF16;
  static constexpr int32_t kLeastNormal = power_of_two_bits(-126), kEpsilon = power_of_two_bits(-7);
  static INLINE Floats read(const uint16_t* p, auto lanes) { return from_bits(load_high(p, lanes)); }
  static INLINE Floats write(uint16_t* p, Floats x, auto lanes) {
    const Ints bits = round_to_bf16(x);
    store_high(p, bits, lanes);
    return from_bits(bits & ~0xFFFF);
  }
  static INLINE void write_stochastic(uint16_t* p, Floats x, Ints noise, auto lanes) {
    store_high(p, round_to_bf16(x, noise), lanes);
  }
};

#ifdef LEANADAM_CONVERTS_FP16
INLINE Floats load_fp16(const uint16_t* p) { return from_fp16(read_as<Halves>(p)); }
#else
INLINE Floats load_fp16(const uint16_t* p) {
  const Ints codes = load(p);
  const Ints finite = to_bits(Half::decode(codes));
  return from_bits((codes & 0x7C00) == 0x7C00 ? finite | kInfinity : finite);
}

INLINE void store_fp16(uint16_t* p, Floats x) {
  const Ints magnitude = add_to_bits(abs(x), Ints{});
  const Ints normal = (magnitude - Half::kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Ints subnormal = to_bits(abs(x) + 0.5f) - to_bits(0.5f);  // the sum's last place is the subnormals' spacing
  const Ints finite = magnitude < Half::kLeastNormal ? subnormal : least(normal, splat(0x7C00));
  store(p, (magnitude > kInfinity ? splat(0x7E00) : finite) | shift_right(to_bits(x) & kSign, 16));
}
#endif

// Finite codes of a `SmallFloat`, times `scale`.
template <class Type, class Code, class Lanes>
INLINE Floats load_scaled(const Code* codes, Floats scale, Lanes lanes) {
#ifdef LEANADAM_CONVERTS_FP16
  // A byte's fields, put in the places of fp16's, make a number that is smaller by the difference in bias.
  if constexpr (sizeof(Code) == 1 && !std::is_same_v<Lanes, int>) {
    constexpr int kShift = Type::kDropped - Half::kDropped;
    const Halves halves = load_signed(codes) * int16_t(1 << kShift) & int16_t(0x8000 | 0x7F << kShift);
    return from_fp16(halves) * (scale * float(1 << (Half::kBias - Type::kBias)));
  }
#endif
  return Type::decode(load(codes, lanes)) * scale;
}

struct F16 {
  using Element = uint16_t;
  static constexpr Dtype kDtype = Dtype::F16;
  static constexpr int32_t kLeastNormal = Half::kLeastNormal, kEpsilon = power_of_two_bits(-10);
  static INLINE Floats read(const uint16_t* p, All) { return load_fp16(p); }
  static INLINE Floats read(const uint16_t* p, int lanes) {
    uint16_t padded[kLanes] = {};
    std::memcpy(padded, p, 2 * lanes);
    return load_fp16(padded);
  }
  static INLINE Floats write(uint16_t* p, Floats x, All) { return store_fp16(p, x), load_fp16(p); }
  static INLINE Floats write(uint16_t* p, Floats x, int lanes) {
    uint16_t padded[kLanes];
    store_fp16(padded, x);
    std::memcpy(p, padded, 2 * lanes);
    return load_fp16(padded);
  }
  static INLINE void write_stochastic(uint16_t* p, Floats x, Ints noise, auto lanes) {
    write(p, Half::round(x, noise & ((1 << Half::kDropped) - 1)), lanes);
  }
};

}  // namespace
}  // namespace leanadam
