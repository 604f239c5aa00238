// The random bits. Mirrors tensors/noise.py.
#pragma once

#include <array>
#include <type_traits>

#include "../run/strip.h"

namespace leanadam {

// Each run of 256 elements has a hash. This holds those of a strip's runs and the next few, which are worked out side
// by side.
struct Noise {
  static constexpr int kRun = 256, kRuns = 16;

  uint64_t key;
  uint32_t factor = 1, addend = 0;  // each word comes multiplied by one and with the other added, at no cost
  uint64_t first = 0;               // the index in the random stream at which the held runs start
  int64_t start = -1;               // of the strip, counted from there
  uint32_t offsets[kRuns + 1]{}, slopes[kRuns + 1]{},
      strides[kRuns + 1]{};  // a ragged end's missing lanes may reach one more
};
static_assert(Noise::kRuns * Noise::kRun >= kLargestBlock + Noise::kRun);

namespace {

INLINE uint64_t absorb(uint64_t key, uint64_t value) {
  uint64_t mixed = (value + 1) * 0x9E3779B97F4A7C15u + key;
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9u;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBu;
  return mixed ^ (mixed >> 31);
}

enum Use { kForWeight, kForExpAvg, kForExpAvgSq };

INLINE uint64_t noise_key(const Job& job, uint64_t step, Use use) {
  return absorb(absorb(absorb(absorb(0, job.seed), job.stream), step), use);
}

NOINLINE void hash_runs(Noise& noise, uint64_t first_run) {
  const uint64_t key = noise.key;
  const uint32_t factor = noise.factor, addend = noise.addend;
  for (uint32_t run = 0; run < Noise::kRuns; ++run) {
    const uint64_t hash = absorb(key, first_run + run);
    const uint32_t slope = uint32_t(hash >> 32) * factor;
    noise.offsets[run] = uint32_t(hash) * factor + addend, noise.slopes[run] = slope,
    noise.strides[run] = slope * kLanes;
  }
  noise.first = first_run * Noise::kRun;
}

// Comes before any loop over a strip that takes the noise.
INLINE void move_to(Noise& noise, const Strip& strip) {
  const bool is_held =
      noise.start >= 0 && strip.first - noise.first <= uint64_t(Noise::kRuns * Noise::kRun - strip.size);
  if (!is_held) hash_runs(noise, strip.first / Noise::kRun);
  noise.start = strip.first - noise.first;
}

// Each element's place in its run, and a vector more on either side.
alignas(64) constexpr auto kPlaces = [] {
  std::array<uint32_t, Noise::kRun + 2 * kLanes> places{};
  for (uint32_t i = 0; i < places.size(); ++i) places[i] = i - kLanes;
  return places;
}();

// The words of consecutive vectors, in the run of element `inside`.
struct Run {
  Words words, stride;
  int64_t stop;

  INLINE Run(const Noise& noise, int64_t i, int64_t inside) {
    const uint64_t run = uint64_t(inside + noise.start) / Noise::kRun;
    stop = (run + 1) * Noise::kRun - noise.start;
    words =
        read_as<Words>(kPlaces.data() + kPlaces.size() - kLanes - (stop - i)) * noise.slopes[run] + noise.offsets[run];
    stride = Words{} + noise.strides[run];
  }
  INLINE Ints next() {
    const Words result = words;
    words += stride;
    return (Ints)result;
  }
};

// These call `body(i, lanes, words)`. A run may end at any lane, but not inside a four.
INLINE void for_each_vector(Vectors range, const Noise& noise, auto body) {
  Run run(noise, range.start, range.start);
  for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    Ints words = run.next();
    if (__builtin_expect(i + kLanes > run.stop, 0)) {
      const int32_t ending = run.stop - i;
      run = Run(noise, i, run.stop);
      const Ints later = run.next();
      words = first_lanes(ending) ? words : later;
    }
    body(i, lanes, words);
  });
}

INLINE void for_each_vector(Fours range, const Noise& noise, auto body) {
  do {
    Run run(noise, range.start, range.start);
    for_each_vector(Fours{range.start, least(range.stop, run.stop)},
                    [&](int64_t i, auto lanes) INLINE_LAMBDA { body(i, lanes, run.next()); });
    range.start = run.stop;
  } while (range.start < range.stop);
}

// The same for ranges that follow one another from a strip's start, and are too short to start a run for each.
class Draws {
  const Noise& noise;
  Run run;

 public:
  INLINE explicit Draws(const Noise& noise) : noise(noise), run(noise, 0, 0) {}

  INLINE void for_each(Vectors range, auto body) { for_each_vector(range, noise, body); }
  INLINE void for_each(Fours range, auto body) {
    for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      if (std::is_same_v<decltype(lanes), OfFour<0>> && i == run.stop) run = Run(noise, i, i);
      body(i, lanes, run.next());
    });
  }
};

INLINE Ints low_bits(Ints words, int count) { return words & ((1 << count) - 1); }

}  // namespace
}  // namespace leanadam
