// int8's codec for a momentum alone. Mirrors formats/signed.py, and works in passes as blocks.h does.
#pragma once

#include <initializer_list>

#include "kinds.h"
#include "outliers.h"

namespace leanadam {
namespace {

class Int8Signed {
  static constexpr int32_t kTopCode = 127, kSignBit = 128, kLeastShift = 17, kSlack = 8;

  struct __attribute__((packed)) Scales {
    float scale;
    int32_t shift;

    // `high` has a code in each lane's top byte. The mask keeps a damaged shift in range.
    INLINE Floats decode(Ints high) const {
      const Ints fields = (high & kTopCode << 24) >> ((24 - uint32_t(shift)) & 31);
      return with_sign_of((from_bits(wrapping_add(fields, splat(kOne))) - 1) * scale, high);
    }
  };

  // Of a block's magnitudes, lane by lane. A bit pattern's top 12 bits are a logarithm, in eighths of an octave.
  struct Summary {
    Ints highest{}, count{}, logarithms{};

    INLINE void add(Floats values) {
      const Ints bits = to_bits(abs(values));
      highest = greatest(highest, bits), count += least(bits, splat(1)), logarithms += bits >> 20;
    }
  };

  uint8_t* const all_codes;
  Scales* const all_scales;
  Noise noise;
  Ints highs[kMostBlocks], counts[kMostBlocks], logarithms[kMostBlocks];
  float old_peaks[kMostBlocks]{}, inverse_scales[kMostBlocks], new_scales[kMostBlocks];
  int32_t shifts[kMostBlocks];
  Scratch values;

 public:
  using Kind = Signed;
  static constexpr TensorSpec kTensors[] = {{Dtype::U8, Per::Element, 1}, {Dtype::I32, Per::Block, 2}};
  static constexpr int kStripSize = 1024;

  Int8Signed(const Job& job, void* const* tensors)
      : all_codes((uint8_t*)tensors[0]),
        all_scales((Scales*)tensors[1]),
        noise{noise_key(job, job.step + 1, kForExpAvg)} {}

  INLINE void open(const Strip& strip) { move_to(noise, strip); }

  INLINE void update(const Strip& strip, const auto& rule) {
    strip.by_fours ? update_blocks<Fours>(strip, rule) : update_blocks<Vectors>(strip, rule);
    fit(strip);
  }

  NOINLINE void encode(const Strip& strip) {
    strip.by_fours ? encode_blocks<Fours>(strip) : encode_blocks<Vectors>(strip);
  }

 private:
  INLINE void keep(int64_t block, const Summary& summary) {
    highs[block] = summary.highest, counts[block] = summary.count, logarithms[block] = summary.logarithms;
  }

  template <class Range>
  NOINLINE void update_blocks(const Strip& strip, const auto& shared_rule) {
    const auto rule = shared_rule;  // in registers, where no store can reach it
    const uint8_t* codes = all_codes + strip.start;
    const Scales* scales = all_scales + strip.first_block;
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      prefetch(scales, block, All{}, kMostBlocks);
      const Scales own = scales[block];
      old_peaks[block] = own.decode(splat(kTopCode << 24))[0];
      Summary summary;
      for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        prefetch(codes, i, lanes);
        const Floats value = rule(i, {own.decode(load_high(codes + i, lanes))}, lanes).value;
        store(values + i, value);
        summary.add(value);
      });
      keep(block, summary);
    });
  }

  // A value that is not finite, or nearly not, is stored as zero, so that it stays out of its block's scale.
  NOINLINE void limit_outliers(int64_t block, Vectors range) {
    for (int64_t i = range.start; i < range.stop; i += kLanes) {
      store(values + i, to_bits(abs(load(values + i))) <= kGreatestPeak ? load(values + i) : Floats{});
    }
    const int32_t cap =
        outlier_cap(range, old_peaks[block], [&](int64_t i) { return to_bits(values[i]) & kMagnitude; });
    Summary summary;
    for (int64_t i = range.start; i < range.stop; i += kLanes) {
      const Floats value = load(values + i), limited = from_bits(least(to_bits(abs(value)), splat(cap)));
      store(values + i, with_sign_of(limited, to_bits(value)));
      summary.add(limited);
    }
    keep(block, summary);
  }

  NOINLINE void fit(const Strip& strip) {
    for (int i = 0; i < strip.blocks; i += kLanes) {
      const int blocks = least(strip.blocks - i, kLanes);
      Ints highest = greatest_of_each(highs + i, blocks);
      const Ints is_unusual = (highest > kGreatestPeak) | has_leapt(highest, load(old_peaks + i));
      if (__builtin_expect(any_lane(is_unusual & first_lanes(blocks)), 0)) {
        for (int k = i; k < i + blocks; ++k) {
          if (is_unusual[k - i]) limit_outliers(k, {strip.bounds[k], strip.bounds[k + 1]});
        }
        highest = greatest_of_each(highs + i, blocks);
      }

      // The least shift whose octaves reach from the peak down to the geometric mean.
      const auto sum = [](Ints a, Ints b) INLINE_LAMBDA { return a + b; };
      const Ints peak = greatest(highest, splat(kLeastPeak)), count = fold_each(counts + i, blocks, sum);
      const Ints depth = (peak >> 20) * count - fold_each(logarithms + i, blocks, sum);
      Ints shift = splat(kLeastShift);
      for (const int octaves : {2, 4, 8, 16}) shift -= depth > count * (8 * octaves);
      const Floats inverse = (from_bits((kTopCode << shift) + (kOne - kSlack)) - 1) * (1 / from_bits(peak));
      store(shifts + i, shift), store(inverse_scales + i, inverse), store(new_scales + i, 1 / inverse);
    }
  }

  template <class Range>
  INLINE void encode_blocks(const Strip& strip) {
    const Upcoming weights = strip.weights;
    Packer codes(all_codes + strip.start);
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      const float inverse_scale = inverse_scales[block];
      const int shift = shifts[block];
      all_scales[strip.first_block + block] = {new_scales[block], shift};
      for_each_vector(range, noise, [&](int64_t i, auto lanes, Ints words) INLINE_LAMBDA {
        prefetch(weights, i, lanes);
        const Floats value = load(values + i);
        const Ints magnitude = (to_bits(abs(value) * inverse_scale + 1) - kOne + low_bits(words, shift)) >> shift;
        codes.put(i, magnitude | (to_bits(value) >> 24 & kSignBit), lanes);
      });
    });
  }
};

}  // namespace
}  // namespace leanadam
