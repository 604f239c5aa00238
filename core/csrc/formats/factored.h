// The codecs of a `Factored` buffer. Mirrors formats/factored.py.
#pragma once

#include "../simd/nibbles.h"
#include "blocks.h"
#include "dense.h"

namespace leanadam {
namespace {

constexpr TensorSpec kRowFactors{Dtype::F32, Per::Row, 1}, kColumnFactors{Dtype::F32, Per::Column, 1},
    kTotals{Dtype::F32, Per::Matrix, 1};

// Finds the factors of a strip's rows, one after another.
class RowFactors {
  const Job& job;
  int64_t row = 0, stop = 0;

  INLINE void enter(int64_t start, int64_t column) {
    const int64_t place = job.window.row + row, matrix = job.window.matrices > 1 ? place / job.window.height : 0;
    share = job.roots.rows[place] / greatest(job.roots.totals[matrix], 0x1p-126f);
    columns = matrix * job.window.width + job.window.column + column - start;
    stop = start + job.columns - column;
  }

 public:
  float share = 0;      // the root of the row's factor, over that of its matrix's total
  int64_t columns = 0;  // plus an element's place in the strip, the place of its column's factor

  INLINE RowFactors(const Job& job, const Strip& strip) : job(job), row(strip.row) { enter(0, strip.column); }

  // Comes before each block.
  INLINE void move_to(int64_t start) {
    if (start == stop) ++row, enter(start, 0);
  }
};

// `Momentum` is a dense codec of a `Signed` buffer. It has no blocks, so a strip lies within a row.
template <class Momentum>
struct FactoredFloats : Momentum {
  using Kind = Factored;
  static constexpr TensorSpec kTensors[] = {Momentum::kTensors[0], kRowFactors, kColumnFactors, kTotals};

  const Job& job;

  FactoredFloats(const Job& job, void* const* tensors) : Momentum(job, tensors), job(job) {}

  INLINE void update(const Strip& strip, const auto rule) {
    const RowFactors row(job, strip);
    const float share = row.share, *const columns = job.roots.columns + row.columns;
    Momentum::update(strip, [=](int64_t i, Signed exp_avg, auto lanes) INLINE_LAMBDA {
      return Signed{rule(i, Factored{exp_avg.value, share * load(columns + i, lanes)}, lanes).exp_avg};
    });
  }
};

// Codes of 4 bits are unpacked into scratch, and coded there as those of 8 are.
template <int kBits>
class FactoredIntegers {
  static constexpr int32_t kLimit = (1 << (kBits - 1)) - 1, kUnit = 1 << 24;
  static constexpr int32_t kMiddle = int32_t(uint32_t(kLimit + 1) << 24);
  static constexpr bool kIsPacked = kBits == 4;

  const Job& job;
  void* const* tensors;
  uint8_t *stored = nullptr, *codes = nullptr;  // these three are the strip's
  uint16_t* steps = nullptr;
  Noise earlier_noise, noise;
  Ints widest[kMostBlocks];  // lane by lane, each block's greatest magnitude
  alignas(64) uint8_t unpacked[kLargestBlock];
  Scratch ratios;

 public:
  using Kind = Factored;
  static constexpr TensorSpec kTensors[] = {{Dtype::U8, kIsPacked ? Per::TwoColumns : Per::Element, 1},
                                            {Dtype::BF16, Per::Block, 1},
                                            kRowFactors,
                                            kColumnFactors,
                                            kTotals};
  static constexpr int kStripSize = 512;

  // Shifted down by 8, the words of `noise` are `kUnit - 1` less the 24 random bits.
  FactoredIntegers(const Job& job, void* const* tensors)
      : job(job),
        tensors(tensors),
        earlier_noise{noise_key(job, job.step, kForExpAvg)},
        noise{noise_key(job, job.step + 1, kForExpAvg), uint32_t(-256), uint32_t(-1)} {}

  INLINE void open(const Strip& strip) {
    stored = (uint8_t*)tensors[0] + (kIsPacked ? (strip.start + strip.row * (job.columns % 2)) / 2 : strip.start);
    codes = kIsPacked ? unpacked : stored, steps = (uint16_t*)tensors[1] + strip.first_block;
    if (kIsPacked) unpack_nibbles(stored, strip.size, unpacked);
    prefetch(steps, 0, All{}, 4 * kMostBlocks);
    move_to(earlier_noise, strip), move_to(noise, strip);
  }

  INLINE void update(const Strip& strip, const auto& rule) {
    strip.by_fours ? update_blocks<Fours>(strip, rule) : update_blocks<Vectors>(strip, rule);
  }

  NOINLINE void encode(const Strip& strip) {
    alignas(64) float inverses[kMostBlocks];
    for (int i = 0; i < strip.blocks; i += kLanes) {
      const int count = least(strip.blocks - i, kLanes);
      const Ints wanted = to_bits(from_bits(greatest_of_each(widest + i, count)) * float(kHeadroom / kLimit));
      const Ints step = wanted >= kLeastScale ? wrapping_add(wanted, splat(0xFFFF)) & -0x10000 : Ints{};
      store(inverses + i, step != 0 ? 1 / from_bits(step) * float(kUnit) : Floats{});
      count == kLanes ? store_high(steps + i, step) : store_high(steps + i, step, count);
    }
    strip.by_fours ? encode_blocks<Fours>(strip, inverses) : encode_blocks<Vectors>(strip, inverses);
    if (kIsPacked) pack_nibbles(unpacked, strip.size, stored);
  }

 private:
  template <class Range>
  NOINLINE void update_blocks(const Strip& strip, const auto& shared_rule) {
    const auto rule = shared_rule;  // in registers, where no store can reach it
    const uint8_t* own_codes = codes;
    const uint16_t* own_steps = steps;
    float* const own_ratios = ratios;
    const float *roots = job.roots.columns, *inverses = job.inverse_columns, *old_columns = (const float*)tensors[3];
    RowFactors row(job, strip);
    Draws draws(earlier_noise);
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      row.move_to(range.start);
      const float step = from_bits(read_as<uint16_t>(own_steps + block) << 16) * (1.0f / kUnit);
      Floats greatest_ratio{};
      draws.for_each(range, [&](int64_t i, auto lanes, Ints words) INLINE_LAMBDA {
        const Ints high = load_high(own_codes + i, lanes);
        const Ints fixed = wrapping_add(with_top_byte(words, high), splat(int32_t(-uint32_t(kMiddle) - kUnit / 2)));
        const Floats old_root = rough_root(to_bits(load(old_columns + row.columns + i, lanes)));
        const Floats root = row.share * load(roots + row.columns + i, lanes);
        const Factored old{(high != 0 ? to_float(fixed) * step : Floats{}) * old_root, root};
        const Floats ratio = rule(i, old, lanes).exp_avg * load(inverses + row.columns + i, lanes);
        store(own_ratios + i, ratio);
        greatest_ratio = greatest_magnitude(greatest_ratio, ratio);
      });
      widest[block] = to_bits(greatest_ratio);
    });
  }

  template <class Range>
  INLINE void encode_blocks(const Strip& strip, const float* inverses) {
    const Upcoming weights = strip.weights;
    const uint8_t* const own = stored;
    Packer target(codes);
    Draws draws(noise);
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      const float inverse = inverses[block];
      draws.for_each(range, [&](int64_t i, auto lanes, Ints words) INLINE_LAMBDA {
        prefetch(weights, i, lanes), prefetch(own, i * kBits / 8, lanes, 2 * kStripSize);
        const Floats ratio = load(ratios + i);
        const Ints fixed = wrapping_add(truncate(ratio * inverse), shift_right(words, 8));
        target.put(i, ratio != 0 ? (fixed >> 24) + (kLimit + 1) : Ints{}, lanes);
      });
    });
  }
};

}  // namespace
}  // namespace leanadam
