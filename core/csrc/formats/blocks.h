// What the block formats share. Mirrors formats/blocks.py and formats/codecs.py.
//
// Each pass waits on a reduction in the one before. So it goes over all of a strip's blocks before the next begins, and
// the blocks' scales are worked out in between, with a block to each lane. In scratch, the lanes past a strip's end
// hold zeros, so it is read in whole vectors. Each pass prefetches a share of the next strip, to keep memory busy.
//
// A pass is compiled twice. Over `Fours` it takes the usual values, and has no guards. Over `Vectors` it takes
// anything: zeros, non-finite values and ragged ends.
#pragma once

#include "../simd/floats.h"
#include "kinds.h"
#include "outliers.h"

namespace leanadam {
namespace {

constexpr int32_t kLeastScale = power_of_two_bits(-100);
constexpr int kGapBits = 20;
constexpr double kHeadroom = 1.001;

template <class Range>
constexpr bool kIsGuarded = std::is_same_v<Range, Vectors>;

struct __attribute__((packed)) Scales {
  static constexpr TensorSpec kSpec{Dtype::I32, Per::Block, 2};

  float peak;
  int32_t packed;

  INLINE Ints gap() const { return splat(packed) & ((1 << kGapBits) - 1); }
  INLINE Floats scale() const { return from_bits(shift_right(splat(packed) & -(1 << kGapBits), 1)); }
};

INLINE Floats rough_root(Ints ratios) { return from_bits((ratios >> 1) + (kOne >> 1)); }

// `PairBlocks` is put together from three parts:
//   First   codes signed values up to `kLimit` times a scale: encode, decode, encoding_noise, kReplaysNoise
//   Second  codes ratios in (0, 1], as bit patterns: gap, floor, encode and then finish, decode, kOctaves
//   Codes   says which tensors hold them
// `finish` may be given packed bytes.

// The levels on which one block's ratios are put.
struct Grid {
  Ints gap, floor;
  Floats inverse_gap;
};

// For each block of a strip, the grid on which `Coding` puts its second moments.
template <class Coding>
struct Grids {
  static constexpr bool kIsNarrow = Coding::kOctaves < 24;  // ratios under such a grid's floor are common, and usual

  Ints flipped_lows[kMostBlocks], highs[kMostBlocks];  // lane by lane, the least and the greatest bit patterns
  float old_peaks[kMostBlocks]{};
  float peaks[kMostBlocks], inverse_peaks[kMostBlocks], inverse_gaps[kMostBlocks];
  int32_t gaps[kMostBlocks], floors[kMostBlocks];
  int32_t is_usual[kMostBlocks];  // no zero, no non-finite value and nothing under the floor: encoding needs no guards

  INLINE void set_range(int64_t block, Ints low, Ints high) { flipped_lows[block] = ~low, highs[block] = high; }

  // Leaves zeros and non-finite values out.
  NOINLINE void set_guarded_range(int64_t block, const float* squares, Vectors range) {
    Ints below_infinity{}, high{};
    for (int64_t i = range.start; i < range.stop; i += kLanes) {
      const Floats x = load(squares + i);
      below_infinity = greatest(below_infinity, where_positive(x, wrapping_add(~to_bits(x), splat(kInfinity + 1))));
      high = greatest(high, where_positive(x, to_bits(x)));
    }
    set_range(block, kInfinity - below_infinity, high);
  }

  // Leaves alone a block whose values all fit on the grid. An outlier's first moment shrinks with the root of its
  // second.
  NOINLINE void limit_outliers(int64_t block, float* squares, float* firsts, Vectors range) {
    const Ints lowest = ~greatest_of_each(flipped_lows + block, 1), highest = greatest_of_each(highs + block, 1);
    if (highest[0] - lowest[0] <= Coding::kOctaves * kOctave) return;
    const auto used = [&](int64_t i) { return to_bits(squares[i]) < kInfinity ? greatest(to_bits(squares[i]), 0) : 0; };
    const int32_t cap = outlier_cap(range, old_peaks[block], used);
    for (int64_t i = range.start; i < range.stop; ++i) {
      if (used(i) <= cap) continue;
      if (firsts) firsts[i] *= from_bits(kOne + ((cap - used(i)) >> 1));
      squares[i] = from_bits(cap);
    }
    set_guarded_range(block, squares, range);
  }

  // A block whose range is not known yet has a range from 0.
  INLINE void fit(const Strip& strip, float* squares, float* firsts = nullptr) {
    for (int i = 0; i < strip.blocks; i += kLanes) {
      const int count = least(strip.blocks - i, kLanes);
      Ints lowest = ~greatest_of_each(flipped_lows + i, count), highest = greatest_of_each(highs + i, count);
      const Ints needs_guards = (lowest <= 0) | (highest > kGreatestPeak) | has_leapt(highest, load(old_peaks + i));
      if (__builtin_expect(any_lane(needs_guards & first_lanes(count)), 0)) {
        for (int k = i; k < i + count; ++k) {
          if (!needs_guards[k - i]) continue;
          const Vectors range{strip.bounds[k], strip.bounds[k + 1]};
          set_guarded_range(k, squares, range);
          if (any_lane(has_leapt(highs[k], old_peaks[k]))) limit_outliers(k, squares, firsts, range);
        }
        lowest = ~greatest_of_each(flipped_lows + i, count), highest = greatest_of_each(highs + i, count);
      }

      const Floats peak = from_bits(clamp(highest, kLeastPeak, kGreatestPeak)), inverse_peak = 1 / peak;
      const Ints least_ratio = least(to_bits(from_bits(lowest) * inverse_peak), splat(kOne));
      const Ints gap = Coding::gap(least_ratio), floor = Coding::floor(gap);
      store(peaks + i, peak), store(inverse_peaks + i, inverse_peak);
      store(gaps + i, gap), store(floors + i, floor), store(inverse_gaps + i, 1 / to_float(greatest(gap, splat(1))));
      store(is_usual + i, ~(kIsNarrow ? needs_guards : needs_guards | (least_ratio < floor)));
    }
  }

  INLINE Grid operator[](int64_t block) const {
    return {splat(gaps[block]), splat(floors[block]), splat(inverse_gaps[block])};
  }
};

// A tensor of codes for each moment.
template <class Stored>
struct SeparateCodes {
  using Code = Stored;
  static constexpr TensorSpec kCodes{Dtype::U8, Per::Element, sizeof(Code)};
  static constexpr TensorSpec kTensors[] = {kCodes, kCodes, Scales::kSpec};
  static constexpr int kFirst = 0, kSecond = 1, kScales = 2;

  static INLINE auto second_of(auto stored) { return stored; }
  static INLINE auto with_first(auto first, auto) { return first; }
};

template <class First, class Second, class Codes>
class PairBlocks {
  using Code = typename Codes::Code;

  void* const* tensors;
  Code *first_codes = nullptr, *second_codes = nullptr;  // these three are the strip's
  Scales* scales = nullptr;
  Noise earlier_noise, first_noise, second_noise;
  Grids<Second> grids;
  Ints widest[kMostBlocks];  // lane by lane, the greatest magnitude that the block's first codes must hold
  Scratch exp_avg, exp_avg_sq;

 public:
  using Kind = AdamPair;
  static constexpr auto& kTensors = Codes::kTensors;
  static constexpr int kStripSize = kLargestBlock;

  PairBlocks(const Job& job, void* const* tensors)
      : tensors(tensors),
        earlier_noise{noise_key(job, job.step, kForExpAvg)},
        first_noise(First::encoding_noise(noise_key(job, job.step + 1, kForExpAvg))),
        second_noise{noise_key(job, job.step + 1, kForExpAvgSq)} {}

  INLINE void open(const Strip& strip) {
    first_codes = (Code*)tensors[Codes::kFirst] + strip.start,
    second_codes = (Code*)tensors[Codes::kSecond] + strip.start;
    scales = (Scales*)tensors[Codes::kScales] + strip.first_block;
    if (First::kReplaysNoise) move_to(earlier_noise, strip);
    move_to(first_noise, strip), move_to(second_noise, strip);
  }

  INLINE void update(const Strip& strip, const auto& rule) {
    strip.by_fours && (kHasMasks || !has_zero(strip)) ? update_blocks<Fours>(strip, rule)
                                                      : update_blocks<Vectors>(strip, rule);
    grids.fit(strip, exp_avg_sq, exp_avg);  // here, so that its divisions finish while the weights move
  }

  NOINLINE void encode(const Strip& strip) {
    for_each_block<Fours>(strip, [&](int64_t block, Fours range) INLINE_LAMBDA {
      if (__builtin_expect(strip.by_fours && grids.is_usual[block], 1)) return encode_second(strip, block, range);
      encode_guarded_second(strip, block, {range.start, range.stop});
    });

    alignas(64) float inverse_scales[kMostBlocks];
    alignas(64) int32_t packed[kMostBlocks];
    for (int i = 0; i < strip.blocks; i += kLanes) {
      const Ints scale =
          to_bits(from_bits(greatest_of_each(widest + i, strip.blocks - i)) * float(kHeadroom / First::kLimit));
      const Ints rounded = (scale >> (kGapBits - 1)) + 1;
      const Floats inverse = 1 / from_bits(shift_left(rounded, kGapBits - 1));
      store(inverse_scales + i, scale >= kLeastScale ? inverse : Floats{});
      store(packed + i, load(grids.gaps + i) | (scale >= kLeastScale ? shift_left(rounded, kGapBits) : Ints{}));
    }
    for (int block = 0; block < strip.blocks; ++block) scales[block] = {grids.peaks[block], packed[block]};
    strip.by_fours ? encode_first<Fours>(strip, inverse_scales) : encode_first<Vectors>(strip, inverse_scales);
  }

 private:
  INLINE bool has_zero(const Strip& strip) const {
    typedef Code Many __attribute__((vector_size(sizeof(Bytes))));
    Many lowest = ~Many{};
    UNROLL(4)
    for (int i = 0; i < strip.size; i += sizeof(Many) / sizeof(Code)) {
      lowest = least(lowest, Codes::second_of(read_as<Many>(second_codes + i)));
    }
    return any_lane((Ints)(lowest == 0));
  }

  template <class Range>
  NOINLINE void update_blocks(const Strip& strip, const auto& shared_rule) {
    const auto rule = shared_rule;  // in registers, where no store can reach it
    const Code *firsts = first_codes, *seconds = second_codes;
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      const Scales own = scales[block];
      grids.old_peaks[block] = own.peak;
      prefetch(scales, block, All{}, kMostBlocks);
      Ints lowest = splat(kInfinity), highest{};
      const auto update = [&](int64_t i, auto lanes, Ints noise = Ints{}) INLINE_LAMBDA {
        if (Codes::kSecond != Codes::kFirst) prefetch(seconds, i, lanes, kStripSize);
        const Ints code = Codes::second_of(load(seconds + i, lanes)), ratios = Second::decode(code, own.gap());
        AdamPair moments{First::decode(firsts + i, own.scale(), noise, lanes) * rough_root(ratios),
                         from_bits(ratios) * own.peak};
        if (kHasMasks || kIsGuarded<Range>)
          moments = {where_nonzero(code, moments.exp_avg), where_nonzero(code, moments.exp_avg_sq)};
        moments = rule(i, moments, lanes);
        store(exp_avg + i, moments.exp_avg), store(exp_avg_sq + i, moments.exp_avg_sq);
        lowest = least(lowest, to_bits(moments.exp_avg_sq)), highest = greatest(highest, to_bits(moments.exp_avg_sq));
      };
      First::kReplaysNoise ? for_each_vector(range, earlier_noise, update) : for_each_vector(range, update);
      grids.set_range(block, lowest, highest);
    });
  }

  // Also turns `exp_avg` into the ratios that its codes will hold.
  template <class Range>
  INLINE void encode_second(const Strip& strip, int64_t block, Range range) {
    const Upcoming weights = strip.weights;
    const Grid grid = grids[block];
    const float inverse_peak = grids.inverse_peaks[block];
    Packer codes(second_codes);
    Floats greatest_first{};
    for_each_vector(range, second_noise, [&](int64_t i, auto lanes, Ints noise) INLINE_LAMBDA {
      prefetch(weights, i, lanes);
      const Floats squares = load(exp_avg_sq + i);
      Ints ratios = to_bits(squares * inverse_peak);
      if (kIsGuarded<Range> || Grids<Second>::kIsNarrow) ratios = greatest(ratios, grid.floor);
      if (kIsGuarded<Range>) ratios = least(ratios, splat(kOne));
      const Ints code = Second::encode(ratios, grid, noise);
      Floats first = load(exp_avg + i) / rough_root(ratios);  // after a step, finite wherever `exp_avg_sq` is
      if (kIsGuarded<Range>) {
        first = where_positive(squares, first);
        codes.put(i, where_positive(squares, Second::finish(code)), lanes);
      } else {
        codes.put(i, code, lanes, [](auto bytes, auto) INLINE_LAMBDA { return Second::finish(bytes); });
      }
      store(exp_avg + i, first);
      greatest_first = greatest_magnitude(greatest_first, first);
    });
    widest[block] = to_bits(greatest_first);
  }

  NOINLINE void encode_guarded_second(const Strip& strip, int64_t block, Vectors range) {
    encode_second(strip, block, range);
  }

  template <class Range>
  INLINE void encode_first(const Strip& strip, const float* inverse_scales) {
    const Code* firsts = first_codes;
    Packer codes(first_codes);
    for_each_block<Range>(strip, [&](int64_t block, Range range) INLINE_LAMBDA {
      const Floats inverse_scale = splat(inverse_scales[block]);
      for_each_vector(range, first_noise, [&](int64_t i, auto lanes, Ints noise) INLINE_LAMBDA {
        prefetch(firsts, i, lanes, kStripSize);
        codes.put(i, First::encode(load(exp_avg + i), inverse_scale, noise), lanes,
                  [](auto bytes, auto old) INLINE_LAMBDA { return Codes::with_first(bytes, old); });
      });
    });
  }
};

template <class Coding, class Code>
class PositiveBlocks {
  Code* codes;
  Scales* scales;
  Noise noise;
  Grids<Coding> grids;
  Scratch squares;

 public:
  using Kind = Positive;
  static constexpr TensorSpec kTensors[] = {{Dtype::U8, Per::Element, sizeof(Code)}, Scales::kSpec};

  PositiveBlocks(const Job& job, void* const* tensors, const auto&)
      : codes((Code*)tensors[0]), scales((Scales*)tensors[1]), noise{noise_key(job, job.step + 1, kForExpAvgSq)} {}

  NOINLINE float* decode(const Strip& strip) {
    const Code* source = codes + strip.start;
    for_each_block(strip, [&](int64_t block, Vectors range) INLINE_LAMBDA {
      const Scales own = scales[strip.first_block + block];
      grids.old_peaks[block] = own.peak, grids.set_range(block, Ints{}, Ints{});
      for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        prefetch(source, i, lanes);
        const Ints code = load(source + i, lanes);
        store(squares + i, where_nonzero(code, from_bits(Coding::decode(code, own.gap())) * own.peak));
      });
    });
    return squares;
  }

  NOINLINE void encode(const Strip& strip) {
    grids.fit(strip, squares);
    move_to(noise, strip);
    Packer target(codes + strip.start);
    for_each_block(strip, [&](int64_t block, Vectors range) INLINE_LAMBDA {
      const Grid grid = grids[block];
      const float inverse_peak = grids.inverse_peaks[block];
      scales[strip.first_block + block] = {grids.peaks[block], grids.gaps[block]};
      for_each_vector(range, noise, [&](int64_t i, auto lanes, Ints words) INLINE_LAMBDA {
        const Floats values = load(squares + i);
        const Ints ratios = least(greatest(to_bits(values * inverse_peak), grid.floor), splat(kOne));
        target.put(i, where_positive(values, Coding::finish(Coding::encode(ratios, grid, words))), lanes);
      });
    });
  }
};

}  // namespace
}  // namespace leanadam
