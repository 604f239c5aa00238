// The random bits. Mirrors noise.py.
#pragma once

#include "job.h"
#include "lanes.h"

namespace leanadam {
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

// Gives the random bits of consecutive elements, a vector at a time.
class Noise {
  static constexpr int kRun = 256;

  uint64_t key, run;
  int left;  // in this run
  Words words, stride;

  INLINE void enter_run(int position) {
    const uint64_t hash = absorb(key, run);
    const uint32_t offset = uint32_t(hash), slope = uint32_t(hash >> 32);
    words = lane_numbers() * slope + (offset + uint32_t(position) * slope);
    stride = Words{} + kLanes * slope;
    left = kRun - position;
  }

 public:
  INLINE Noise(uint64_t key, uint64_t first) : key(key), run(first / kRun) { enter_run(first % kRun); }

  // The next vector's low `bits`. A run may end at any lane.
  INLINE Ints next(int bits, auto) {
    Words result = words;
    if (__builtin_expect((left -= kLanes) < 0, 0)) {
      const int ending = left + kLanes;
      ++run;
      enter_run(-ending);
      left -= kLanes;
      result = (Ints)lane_numbers() < ending ? result : words;
    }
    words += stride;
    return (Ints)result & ((1 << bits) - 1);
  }

  // No run ends inside a four.
  template <int kIndex>
  INLINE Ints next(int bits, OfFour<kIndex>) {
    if (kIndex == 0) {
      if (__builtin_expect(left == 0, 0)) ++run, enter_run(0);
      left -= kFour;
    }
    const Words result = words;
    words += stride;
    return (Ints)result & ((1 << bits) - 1);
  }
};

}  // namespace
}  // namespace leanadam
