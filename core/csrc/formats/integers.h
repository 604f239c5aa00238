// Mirrors formats/integers.py.
#pragma once

#include "blocks.h"

namespace leanadam {
namespace {

template <int kBits>
struct DitheredGrid {
  static constexpr double kLimit = ((1 << kBits) - 1) / 2.0;
  static constexpr int32_t kUnit = 1 << 24;

  float unit_scale;

  INLINE explicit DitheredGrid(float scale) : unit_scale(scale * (1.0f / kUnit)) {}
  static INLINE Ints encode(Floats values, float inverse_scale, Ints noise) {
    const Ints codes = shift_right(wrapping_add(truncate(values * (inverse_scale * kUnit)), kUnit / 2 - 1 - noise), 24);
    return kBits == 8 ? codes : codes & ((1 << kBits) - 1);
  }
  INLINE Floats decode(Ints codes, Noise& noise) const {
    return to_float((shift_left(codes, 32 - kBits) >> (8 - kBits)) | noise.next(24)) * unit_scale;
  }
};

struct FineLogGrid {
  static constexpr int32_t kSteps = 254, kOctave = 1 << 23;

  int32_t spacing, floor;
  float inverse_spacing;

  static INLINE int32_t gap(int32_t least_ratio) {
    const int32_t span = least(greatest(kOne - (kSteps + 4) - least_ratio, kSteps), kSteps * kOctave / 8);
    const int32_t per_octave = kSteps * kOctave / span;
    return least((per_octave + (kOctave - 1)) / per_octave, kOctave / 8 - 1);
  }

  INLINE explicit FineLogGrid(int32_t gap) : spacing(gap), floor(kOne - gap * kSteps), inverse_spacing(1 / float(gap)) {}
  INLINE Ints encode(Ints ratios, Ints noise) const {
    const Floats position = to_float(ratios - floor) * inverse_spacing;
    return truncate(position + from_bits(noise | kOne));  // at worst 256, which the store saturates
  }
  INLINE Ints decode(Ints codes) const { return codes * spacing + (floor - spacing); }
};

using Int8State = BlockState<DitheredGrid<8>, FineLogGrid, SeparateCodes<uint8_t>>;

}  // namespace
}  // namespace leanadam
