// Mirrors formats/small_floats.py.
#pragma once

#include "blocks.h"

namespace leanadam {
namespace {

template <class Type>
struct SignedFloat {
  static constexpr double kLimit = Type::kGreatest;
  static constexpr bool kReplaysNoise = false;

  static INLINE Noise encoding_noise(uint64_t key) { return {key}; }
  static INLINE Ints encode(Floats values, Floats inverse_scale, Ints noise) {
    return Type::encode(values * inverse_scale, low_bits(noise, Type::kDropped));
  }
  static INLINE Floats decode(const auto* codes, Floats scale, Ints, auto lanes) {
    return load_scaled<Type>(codes, scale, lanes);
  }
};

template <int kMantissaBits>
struct RatioFloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr int32_t kBase = power_of_two_bits(-30), kOctaves = 29;

  static INLINE Ints gap(Ints) { return Ints{}; }
  static INLINE Ints floor(Ints) { return splat(kBase + kOctave); }
  static INLINE Ints encode(Ints ratios, const Grid&, Ints noise) {
    return (ratios - kBase + low_bits(noise, kDropped)) >> kDropped;
  }
  static INLINE auto finish(auto codes) { return codes; }
  static INLINE Ints decode(Ints codes, Ints) { return (codes << kDropped) + kBase; }
};

using Fp8Pair = PairBlocks<SignedFloat<SmallFloat<3, 4>>, RatioFloat<3>, SeparateCodes<uint8_t>>;
using Fp8Positive = PositiveBlocks<RatioFloat<3>, uint8_t>;
using Fp16Pair = PairBlocks<SignedFloat<Half>, RatioFloat<10>, SeparateCodes<uint16_t>>;
using Fp16Positive = PositiveBlocks<RatioFloat<10>, uint16_t>;

}  // namespace
}  // namespace leanadam
