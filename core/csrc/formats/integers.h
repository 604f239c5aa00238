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
  static INLINE Ints encode(Floats values, float inverse_scale, Noise& noise, auto lanes) {
    const Ints codes = shift_right(
        wrapping_add(truncate(values * (inverse_scale * kUnit)), kUnit / 2 - 1 - noise.next(24, lanes)), 24);
    return kBits == 8 ? codes : codes & ((1 << kBits) - 1);
  }
  INLINE Floats decode(Ints codes, Noise& noise, auto lanes) const {
    return to_float((shift_left(codes, 32 - kBits) >> (8 - kBits)) | noise.next(24, lanes)) * unit_scale;
  }
};

constexpr int32_t kOctave = 1 << 23;

struct FineLogGrid {
  static constexpr int32_t kSteps = 254;

  int32_t spacing, floor;
  float inverse_spacing;

  static INLINE int32_t gap(int32_t least_ratio) {
    const int32_t span = least(greatest(kOne - (kSteps + 4) - least_ratio, kSteps), kSteps * kOctave / 8);
    const int32_t per_octave = kSteps * kOctave / span;
    return least((per_octave + (kOctave - 1)) / per_octave, kOctave / 8 - 1);
  }

  FineLogGrid() = default;
  INLINE explicit FineLogGrid(int32_t gap)
      : spacing(gap), floor(kOne - gap * kSteps), inverse_spacing(1 / float(gap)) {}
  INLINE Ints encode(Ints ratios, Noise& noise, auto lanes) const {
    const Floats position = to_float(ratios - floor) * inverse_spacing;
    return truncate(position + from_bits(noise.next(23, lanes) | kOne));  // at worst 256, which the store saturates
  }
  INLINE Ints decode(Ints codes) const { return codes * spacing + (floor - spacing); }
};

struct CoarseLogGrid {
  static constexpr int32_t kSteps = 14, kUnit = 16, kPerGap = kSteps * kUnit;

  int32_t spacing, floor;
  float inverse_spacing;

  static INLINE int32_t gap(int32_t least_ratio) {
    return least(greatest((kOne - 4 + kPerGap - 1 - least_ratio) / kPerGap, 1), 3 * kOctave / 2 / kUnit);
  }

  CoarseLogGrid() = default;
  INLINE explicit CoarseLogGrid(int32_t gap)
      : spacing(gap * kUnit), floor(kOne - gap * kPerGap), inverse_spacing(1 / float(spacing)) {}
  INLINE Ints encode(Ints ratios, Noise& noise, auto lanes) const {
    const Ints index = truncate(to_float(ratios - floor) * inverse_spacing), below = floor + index * spacing;
    const Floats threshold =
        (from_bits(below + spacing) - from_bits(below)) * (from_bits(noise.next(23, lanes) | kOne) - 1.0f);
    return from_bits(ratios) - from_bits(below) > threshold ? index + 2 : index + 1;
  }
  INLINE Ints decode(Ints codes) const { return codes * spacing + (floor - spacing); }
};

// The first moment's code in the upper half of a byte, and the second's in the lower.
struct SharedByte {
  using Element = uint8_t;
  static constexpr int kTensors = 1;

  uint8_t* codes;

  INLINE SharedByte(const Job& job, int64_t start) : codes((uint8_t*)job.state[0] + start) {}
  INLINE Ints read_first(int64_t i, auto lanes) const { return load(codes + i, lanes) >> 4; }
  INLINE Ints read_second(int64_t i, auto lanes) const {
    return prefetch(codes + i, lanes), load(codes + i, lanes) & 0xF;
  }
  INLINE void write_second(bool by_fours, int start, int stop, auto produce) const {
    store_each(by_fours, codes, start, stop, produce);
  }
  INLINE void write_first(bool by_fours, int start, int stop, auto produce) const {
    store_each(by_fours, codes, start, stop,
               [&](int64_t i, auto lanes) INLINE_LAMBDA { return produce(i, lanes) << 4 | load(codes + i, lanes); });
  }
};

using Int4State = BlockState<DitheredGrid<4>, CoarseLogGrid, SharedByte, FineLogGrid>;
using Int8State = BlockState<DitheredGrid<8>, FineLogGrid, SeparateCodes<uint8_t>>;

}  // namespace
}  // namespace leanadam
