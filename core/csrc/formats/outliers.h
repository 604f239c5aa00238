// Keeps one huge gradient element from harming the other elements of its block. Mirrors formats/outliers.py.
#pragma once

#include "../simd/floats.h"

namespace leanadam {
namespace {

constexpr int32_t kLeastPeak = power_of_two_bits(-90), kGreatestPeak = power_of_two_bits(120);
constexpr int kMostOutliers = 3;
constexpr float kGreatestLeap = 256;

// Whether the cap can change anything. It is rarely so, and what follows need not be fast.
INLINE Ints has_leapt(Ints highest, auto old_peak) { return from_bits(highest) > old_peak * kGreatestLeap; }

// The cap of one block, as a bit pattern. `magnitude(i)` is one too, and 0 for an element that doesn't count.
INLINE int32_t outlier_cap(Vectors range, float old_peak, auto magnitude) {
  int32_t tops[kMostOutliers + 1]{};  // in falling order
  for (int64_t i = range.start; i < range.stop; ++i) {
    int32_t value = magnitude(i);
    if (value <= tops[kMostOutliers]) continue;
    for (int32_t& top : tops) {
      const int32_t lesser = least(top, value);
      top = greatest(top, value), value = lesser;
    }
  }
  if (tops[kMostOutliers] == 0) return kInfinity;
  return to_bits(greatest(old_peak, from_bits(greatest(tops[kMostOutliers], kLeastPeak))) * kGreatestLeap);
}

}  // namespace
}  // namespace leanadam
