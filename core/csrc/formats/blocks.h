// What the block formats share. Mirrors formats/blocks.py.
//
// Each pass waits on a reduction in the one before. So it goes over all of a strip's blocks before the next begins, and
// those waits overlap.
#pragma once

#include "../rule.h"

namespace leanadam {
namespace {

constexpr int32_t kLeastPeak = power_of_two_bits(-90), kGreatestPeak = power_of_two_bits(120);
constexpr int32_t kLeastScale = power_of_two_bits(-100);
constexpr int kGapBits = 20;
constexpr double kHeadroom = 1.001;

struct __attribute__((packed)) Scales {
  float peak;
  uint32_t packed;

  INLINE int32_t gap() const { return packed & ((1 << kGapBits) - 1); }
  INLINE float scale() const { return from_bits(int32_t(packed >> kGapBits << (kGapBits - 1))); }
};

INLINE Floats rough_root(Ints ratios) { return from_bits((ratios >> 1) + (kOne >> 1)); }

// The least and greatest of some second moments, as bit patterns.
struct Range {
  int32_t lowest, highest;

  INLINE static Range across(Ints lowest, Ints highest) { return {~greatest_lane(~lowest), greatest_lane(highest)}; }
  INLINE bool all_used() const { return lowest > 0 && highest <= kGreatestPeak; }

  static Range of_used(const float* squares, int size) {
    Ints below_infinity{}, highest{};
    for_each_vector(size, [&](int64_t i, auto) INLINE_LAMBDA {
      const Floats x = load(squares + i);
      below_infinity = greatest(below_infinity, where_positive(x, wrapping_add(~to_bits(x), splat(kInfinity + 1))));
      highest = greatest(highest, where_positive(x, to_bits(x)));
    });
    return across(kInfinity - below_infinity, highest);
  }

  INLINE float peak() const { return from_bits(least(greatest(highest, kLeastPeak), kGreatestPeak)); }
  INLINE int32_t least_ratio() const { return least(to_bits(from_bits(lowest) * (1 / peak())), kOne); }
};

// A tensor of codes for each moment.
template <class Code>
struct SeparateCodes {
  using Element = Code;
  static constexpr int kTensors = 2;

  Code *first, *second;

  INLINE SeparateCodes(const Job& job, int64_t start)
      : first((Code*)job.state[0] + start), second((Code*)job.state[1] + start) {}
  INLINE Ints read_first(int64_t i, auto lanes) const { return prefetch(first + i, lanes), load(first + i, lanes); }
  INLINE Ints read_second(int64_t i, auto lanes) const { return prefetch(second + i, lanes), load(second + i, lanes); }
  INLINE void write_second(bool by_fours, int start, int stop, auto produce) const {
    store_each(by_fours, second, start, stop, produce);
  }
  INLINE void write_first(bool by_fours, int start, int stop, auto produce) const {
    store_each(by_fours, first, start, stop, produce);
  }
};

// In scratch, lanes past a strip's end hold the zeros that decoding left there, so it is read in whole vectors.
template <class First, class Second, class Codes, class Maximum = Second>
class BlockState {
  using Code = typename Codes::Element;
  static constexpr int kScales = Codes::kTensors, kMaxCodes = kScales + 1, kMaxScales = kScales + 2;
  static constexpr int kMostBlocks = kLargestBlock / kSmallestBlock;

  const Job& job;
  const uint64_t earlier_key, first_key, second_key;

  // What the passes need of each block. It is worked out in loops of its own, in which the divisions overlap.
  Range ranges[kMostBlocks];
  Second codings[kMostBlocks];
  float inverses[kMostBlocks];  // of the peak, and then of the scale
  int32_t widest_ratios[kMostBlocks];
  bool is_usual[kMostBlocks];  // no zero, no non-finite value and nothing under the floor: encoding needs no guards

 public:
  static constexpr Format format(int id) {
    Format format{id, true, 512, kMaxCodes, kMaxScales + 1, {}, update_strips<BlockState>};
    for (int i = 0; i < kMaxScales; ++i) format.tensors[i] = {Dtype::U8, Per::Element, sizeof(Code)};
    format.tensors[kScales] = format.tensors[kMaxScales] = {Dtype::I32, Per::Block, 2};
    return format;
  }

  explicit BlockState(const Job& job)
      : job(job),
        earlier_key(noise_key(job, job.step, kForExpAvg)),
        first_key(noise_key(job, job.step + 1, kForExpAvg)),
        second_key(noise_key(job, job.step + 1, kForExpAvgSq)) {}

  void advance(const Strip& strip, const auto averages) {
    Scales* all_scales = scales_of(strip, kScales);
    const Codes codes(job, strip.start);
    float *exp_avg = strip.exp_avg, *exp_avg_sq = strip.exp_avg_sq;
    Noise noise(earlier_key, strip.first);
    for_each_block(strip, [&](int block, int start, int stop) INLINE_LAMBDA {
      const Scales scales = all_scales[block];
      const First first(scales.scale());
      const Second second(scales.gap());
      Ints lowest = splat(kInfinity), highest{};
      for_each_vector(strip.by_fours, start, stop, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        const Ints code = codes.read_second(i, lanes), ratios = second.decode(code);
        const Floats ratio = first.decode(codes.read_first(i, lanes), noise, lanes);
        const Moments old{code != 0 ? ratio * rough_root(ratios) : Floats{},
                          code != 0 ? from_bits(ratios) * scales.peak : Floats{}};
        const Moments moments = averages(i, old, lanes);
        store(exp_avg + i, moments.exp_avg);
        store(exp_avg_sq + i, moments.exp_avg_sq);
        lowest = least(lowest, to_bits(moments.exp_avg_sq));
        highest = greatest(highest, to_bits(moments.exp_avg_sq));
      });
      ranges[block] = Range::across(lowest, highest);
    });
    // Done here so that its divisions finish while the weights move.
    for_each_block(strip, [&](int block, int start, int stop) INLINE_LAMBDA {
      const bool all_used = ranges[block].all_used();
      const Range range = all_used ? ranges[block] : Range::of_used(exp_avg_sq + start, stop - start);
      const int32_t gap = Second::gap(range.least_ratio());
      all_scales[block] = {range.peak(), uint32_t(gap)};
      codings[block] = Second(gap);
      inverses[block] = 1 / range.peak();
      is_usual[block] = all_used && range.least_ratio() >= codings[block].floor;
    });
  }

  void decode_maximum(const Strip& strip) {
    for_each_block(strip, [&](int block, int start, int stop) {
      const Scales scales = scales_of(strip, kMaxScales)[block];
      const Maximum coding(scales.gap());
      const Code* codes = (const Code*)job.state[kMaxCodes] + strip.start;
      float* squares = strip.max_exp_avg_sq;
      for_each_vector(start, stop, [=](int64_t i, auto lanes) INLINE_LAMBDA {
        const Ints code = load(codes + i, lanes);
        store(squares + i, code != 0 ? from_bits(coding.decode(code)) * scales.peak : Floats{});
      });
    });
  }

  void encode(const Strip& strip) {
    Scales* scales = scales_of(strip, kScales);
    const Codes codes(job, strip.start);
    float *exp_avg = strip.exp_avg, *exp_avg_sq = strip.exp_avg_sq;

    // This pass also turns `exp_avg` into the ratios that its codes will hold.
    Noise second_noise(second_key, strip.first);
    for_each_block(strip, [&](int block, int start, int stop) INLINE_LAMBDA {
      const Second second = codings[block];
      const float inverse_peak = inverses[block];
      Ints widest{};
      const auto encode_second = [&](bool usual) INLINE_LAMBDA {
        codes.write_second(strip.by_fours, start, stop, [&](int64_t i, auto lanes) INLINE_LAMBDA {
          const Floats squares = load(exp_avg_sq + i);
          const Ints unclamped = to_bits(squares * inverse_peak),
                     ratios = usual ? unclamped : clamp(unclamped, second.floor);
          Ints code = second.encode(ratios, second_noise, lanes);
          Floats first = load(exp_avg + i) / rough_root(ratios);  // after a step, finite wherever `squares` is
          if (!usual) code = where_positive(squares, code), first = where_positive(squares, first);
          widest = greatest(widest, to_bits(abs(first)));
          store(exp_avg + i, first);
          return code;
        });
      };
      is_usual[block] ? encode_second(true) : encode_second(false);
      widest_ratios[block] = greatest_lane(widest);
    });

    for_each_block(strip, [&](int block, int, int) INLINE_LAMBDA {
      const int32_t scale = to_bits(from_bits(widest_ratios[block]) * float(kHeadroom / First::kLimit));
      if (scale >= kLeastScale) scales[block].packed |= uint32_t((scale >> (kGapBits - 1)) + 1) << kGapBits;
      inverses[block] = scale >= kLeastScale ? 1 / scales[block].scale() : 0;
    });

    Noise first_noise(first_key, strip.first);
    for_each_block(strip, [&](int block, int start, int stop) INLINE_LAMBDA {
      const float inverse_scale = inverses[block];
      codes.write_first(strip.by_fours, start, stop, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        return First::encode(load(exp_avg + i), inverse_scale, first_noise, lanes);
      });
    });
    if (job.amsgrad) encode_maximum(strip);
  }

 private:
  // Calls `body(block, start, stop)`, all counted from the strip's start.
  INLINE void for_each_block(const Strip& strip, auto body) const {
    const int size = strip.size, block_size = job.block_size;
    for (int block = 0, start = 0; start < size; ++block, start += block_size) {
      body(block, start, least(start + block_size, size));
    }
  }

  INLINE Scales* scales_of(const Strip& strip, int tensor) const {
    return (Scales*)job.state[tensor] + strip.first_block;
  }

  static INLINE Ints clamp(Ints ratios, int32_t floor) { return greatest(least(ratios, splat(kOne)), splat(floor)); }

  void encode_maximum(const Strip& strip) {
    Code* codes = (Code*)job.state[kMaxCodes] + strip.start;
    const float* largest = strip.max_exp_avg_sq;
    Noise noise(second_key, strip.first);
    for_each_block(strip, [&](int block, int start, int stop) {
      const Range range = Range::of_used(largest + start, stop - start);
      const int32_t gap = Maximum::gap(range.least_ratio());
      scales_of(strip, kMaxScales)[block] = {range.peak(), uint32_t(gap)};
      const Maximum coding(gap);
      const float inverse_peak = 1 / range.peak();
      store_each(false, codes, start, stop, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        const Floats squares = load(largest + i);
        return where_positive(squares,
                              coding.encode(clamp(to_bits(squares * inverse_peak), coding.floor), noise, lanes));
      });
    });
  }
};

}  // namespace
}  // namespace leanadam
