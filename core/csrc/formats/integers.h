// Mirrors formats/integers.py.
#pragma once

#include "blocks.h"

namespace leanadam {
namespace {

// It encodes to a signed byte, and decodes a byte's upper `kBits`.
template <int kBits>
struct DitheredGrid {
  static constexpr double kLimit = ((1 << kBits) - 1) / 2.0;
  static constexpr int32_t kUnit = 1 << 24;
  static constexpr bool kReplaysNoise = true;

  // Shifted down by 8, these words are `kUnit / 2 - 1` less the 24 random bits.
  static INLINE Noise encoding_noise(uint64_t key) { return {key, uint32_t(-256), INT32_MAX}; }
  static INLINE Ints encode(Floats values, Floats inverse_scale, Ints noise) {
    return shift_right(wrapping_add(truncate(values * (inverse_scale * float(kUnit))), noise >> 8), 24);
  }
  static INLINE Floats decode(const uint8_t* codes, Floats scale, Ints noise, auto lanes) {
    return to_float(with_top_byte(noise, load_high(codes, lanes) >> (8 - kBits))) * (scale * (1.0f / kUnit));
  }
};

struct FineLogGrid {
  static constexpr int32_t kSteps = 254, kOctaves = 32;

  static INLINE Ints gap(Ints least_ratio) {
    const Ints span = clamp(kOne - (kSteps + 4) - least_ratio, kSteps, kSteps * kOctave / 8);
    const Ints per_octave = divide(splat(kSteps * kOctave), span);
    return least(divide(per_octave + (kOctave - 1), per_octave), splat(kOctave / 8 - 1));
  }
  static INLINE Ints floor(Ints gap) { return kOne - gap * kSteps; }
  static INLINE Ints encode(Ints ratios, const Grid& grid, Ints noise) {
    const Floats position = to_float(ratios - grid.floor) * grid.inverse_gap;
    return truncate(position + from_bits(low_bits(noise, 23) | kOne));  // at worst 256, which the store saturates
  }
  static INLINE auto finish(auto codes) { return codes; }
  static INLINE Ints decode(Ints codes, Ints gap) { return codes * gap + (floor(gap) - gap); }
};

struct CoarseLogGrid {
  static constexpr int32_t kSteps = 14, kOctaves = 21, kUnit = 16, kPerGap = kSteps * kUnit;

  static INLINE Ints gap(Ints least_ratio) {
    return clamp((kOne - 4 + kPerGap - 1 - least_ratio) / kPerGap, 1, 3 * kOctave / 2 / kUnit);
  }
  static INLINE Ints floor(Ints gap) { return kOne - gap * kPerGap; }
  static INLINE Ints encode(Ints ratios, const Grid& grid, Ints noise) {
    const Floats position = to_float(ratios - grid.floor) * (grid.inverse_gap / float(kUnit));
    const Floats bend = to_float(grid.gap) * 0x1p-23f, draws = to_float(low_bits(noise, 23));
    return truncate(position + (draws * (bend * 0x1p-46f) + (1 - bend) * 0x1p-23f) * draws);
  }
  template <class Codes>
  static INLINE Codes finish(Codes codes) {
    return least(codes, Codes{} + kSteps) + 1;
  }
  static INLINE Ints decode(Ints codes, Ints gap) { return codes * (gap * kUnit) + (floor(gap) - gap * kUnit); }
};

// The first moment's code is the upper half of a byte, and the second's, which is written earlier, the lower.
struct SharedByte {
  using Code = uint8_t;
  static constexpr TensorSpec kTensors[] = {{Dtype::U8, Per::Element, 1}, Scales::kSpec};
  static constexpr int kFirst = 0, kSecond = 0, kScales = 1;

  static INLINE auto second_of(auto stored) { return stored & 0xF; }
  template <class Codes>
  static INLINE Codes with_first(Codes first, Codes stored) {
    return (Codes)((Words)(first & 0xF) << 4) | stored;
  }
};

using Int4Pair = PairBlocks<DitheredGrid<4>, CoarseLogGrid, SharedByte>;
using Int8Pair = PairBlocks<DitheredGrid<8>, FineLogGrid, SeparateCodes<uint8_t>>;
using Int8Positive = PositiveBlocks<FineLogGrid, uint8_t>;

}  // namespace
}  // namespace leanadam
