// Mirrors formats/small_floats.py.
#pragma once

#include "blocks.h"

namespace leanadam {
namespace {

template <class Type>
struct SignedFloat {
  static constexpr double kLimit = Type::kGreatest;

  float scale;

  INLINE explicit SignedFloat(float scale) : scale(scale) {}
  static INLINE Ints encode(Floats values, float inverse_scale, Noise& noise, auto lanes) {
    return Type::encode(values * inverse_scale, noise.next(Type::kDropped, lanes));
  }
  INLINE Floats decode(Ints codes, Noise&, auto) const { return Type::decode(codes) * scale; }
};

template <int kMantissaBits>
struct RatioFloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int32_t kBase = power_of_two_bits(-30), floor = power_of_two_bits(-29);

  static INLINE int32_t gap(int32_t) { return 0; }
  RatioFloat() = default;
  INLINE explicit RatioFloat(int32_t) {}
  INLINE Ints encode(Ints ratios, Noise& noise, auto lanes) const {
    return (ratios - kBase + noise.next(kDropped, lanes)) >> kDropped;
  }
  INLINE Ints decode(Ints codes) const { return (codes << kDropped) + kBase; }
};

using Fp8State = BlockState<SignedFloat<SmallFloat<3, 4>>, RatioFloat<3>, SeparateCodes<uint8_t>>;
using Fp16State = BlockState<SignedFloat<Half>, RatioFloat<10>, SeparateCodes<uint16_t>>;

}  // namespace
}  // namespace leanadam
