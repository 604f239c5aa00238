// Sums of squares, in fp64: the order of summation then stays far below what an fp32 coefficient can show.
#pragma once

#include "../simd/floats.h"
#include "strip.h"

namespace leanadam {
namespace {

template <class Type, bool kFiniteOnly>
Sum sum_squares_of(const typename Type::Element* values, int count) {
  Doubles low_sum{}, high_sum{};
  Ints dropped{};
  const auto add = [&](int64_t i, auto lanes) INLINE_LAMBDA {
    prefetch(values, i, lanes);
    Floats x = Type::read(values + i, lanes);
    if (kFiniteOnly) {
      const Ints magnitude = to_bits(x) & kMagnitude;
      dropped = magnitude < kInfinity ? dropped : dropped + 1;
      x = magnitude < kInfinity ? x : Floats{};
    }
    const Doubles low = low_doubles(x), high = high_doubles(x);
    low_sum += low * low;
    high_sum += high * high;
  };
  if (count >= kFour) for_each_vector(Fours{0, count & -kFour}, add);
  for_each_vector(Vectors{count & -kFour, count}, add);

  Sum sum{0, double(count)};
  for (int i = 0; i < kLanes / 2; ++i) sum.squares += low_sum[i] + high_sum[i];
  for (int i = 0; i < kLanes; ++i) sum.count -= dropped[i];
  return sum;
}

template <class Type>
Sum sum_squares(const void* tensor, int64_t start, int count, bool finite_only) {
  const auto* values = (const typename Type::Element*)tensor + start;
  const Sum sum = sum_squares_of<Type, false>(values, count);
  return finite_only && !__builtin_isfinite(sum.squares) ? sum_squares_of<Type, true>(values, count) : sum;
}

}  // namespace
}  // namespace leanadam
