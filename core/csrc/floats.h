// bf16 and fp16 in memory, and rounding to narrower floats. Mirrors floats.py.
#pragma once

#include "job.h"
#include "lanes.h"

namespace leanadam {
namespace {

constexpr int32_t kOne = 0x3F800000, kInfinity = 0x7F800000, kMagnitude = 0x7FFFFFFF, kSign = INT32_MIN;

constexpr int32_t power_of_two_bits(int exponent) { return kOne + exponent * (1 << 23); }
INLINE Floats abs(Floats x) { return from_bits(to_bits(x) & kMagnitude); }
INLINE Floats with_sign_of(Floats magnitude, Ints sign) { return from_bits(to_bits(magnitude) | (sign & kSign)); }
// Adding to a NaN's pattern could turn it into a number, so it is replaced by one that is safe to add to.
INLINE Ints add_to_bits(Floats x, Ints addend) { return x == x ? wrapping_add(to_bits(x), addend) : splat(0x7FC00000); }

// These two return bit patterns whose upper halves are the bf16 values.
INLINE Ints round_to_bf16(Floats x, Ints noise) { return add_to_bits(x, noise); }
INLINE Ints round_to_bf16(Floats x) { return round_to_bf16(x, ((to_bits(x) >> 16) & 1) + 0x7FFF); }

// A float with subnormals and no special values, such as the finite part of fp16.
template <int kExponentBits, int kMantissaBits>
struct SmallFloat {
  static constexpr int kDropped = 23 - kMantissaBits, kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr int32_t kLeastNormal = power_of_two_bits(2 - (1 << (kExponentBits - 1)));
  static constexpr int32_t kRebias = kLeastNormal - (1 << 23);

  static INLINE Floats decode(Ints codes) {
    const Ints fields = (codes & ((1 << (kExponentBits + kMantissaBits)) - 1)) << kDropped;
    const Floats subnormal = from_bits(fields + kLeastNormal) - from_bits(kLeastNormal);
    return with_sign_of(fields < (1 << 23) ? subnormal : from_bits(fields + kRebias), shift_left(codes, kSignShift));
  }

  // Rounds stochastically, given 16 random bits. The result is still fp32.
  static INLINE Floats round(Floats x, Ints noise) {
    const Floats lift = abs(x) < from_bits(kLeastNormal) ? from_bits(splat(kLeastNormal)) : Floats{};
    const Ints rounded = add_to_bits(abs(x) + lift, widen(noise)) & -(1 << kDropped);
    return with_sign_of(from_bits(rounded) - lift, to_bits(x));
  }

  static INLINE Ints widen(Ints noise) {
    if constexpr (kDropped >= 16) return noise << (kDropped - 16);
    else return noise >> (16 - kDropped);
  }
};
using Half = SmallFloat<5, 10>;

// The three element types of weights and gradients. A store rounds to nearest.

struct F32 {
  using Element = float;
  static constexpr Dtype kDtype = Dtype::F32;
  static INLINE Floats read(const float* p, auto lanes) { return load(p, lanes); }
  static INLINE void write(float* p, Floats x, auto lanes) { store(p, x, lanes); }
};

struct BF16 {
  using Element = uint16_t;
  static constexpr Dtype kDtype = Dtype::BF16;
  static INLINE Floats read(const uint16_t* p, auto lanes) { return from_bits(shift_left(load(p, lanes), 16)); }
  static INLINE void write_bits(uint16_t* p, Ints bits, auto lanes) { store(p, shift_right(bits, 16), lanes); }
  static INLINE void write(uint16_t* p, Floats x, auto lanes) { write_bits(p, round_to_bf16(x), lanes); }
  static INLINE void write_stochastic(uint16_t* p, Floats x, Ints noise, auto lanes) {
    write_bits(p, round_to_bf16(x, noise), lanes);
  }
};

#ifndef LEANADAM_CONVERTS_FP16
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

struct F16 {
  using Element = uint16_t;
  static constexpr Dtype kDtype = Dtype::F16;
  static INLINE Floats read(const uint16_t* p, All) { return load_fp16(p); }
  static INLINE Floats read(const uint16_t* p, int lanes) {
    uint16_t padded[kLanes] = {};
    std::memcpy(padded, p, 2 * lanes);
    return load_fp16(padded);
  }
  static INLINE void write(uint16_t* p, Floats x, All) { store_fp16(p, x); }
  static INLINE void write(uint16_t* p, Floats x, int lanes) {
    uint16_t padded[kLanes];
    store_fp16(padded, x);
    std::memcpy(p, padded, 2 * lanes);
  }
  static INLINE void write_stochastic(uint16_t* p, Floats x, Ints noise, auto lanes) {
    write(p, Half::round(x, noise), lanes);
  }
};

}  // namespace
}  // namespace leanadam
