// Sums of squares, in fp64: the order of summation then stays far below what an fp32 coefficient can show.
#pragma once

#include "floats.h"

namespace leanadam {
namespace {

template <class Type>
Sum sum_squares(const void* tensor, int64_t start, int count, bool finite_only) {
  typedef float Halves __attribute__((vector_size(2 * kLanes)));
  typedef double Doubles __attribute__((vector_size(4 * kLanes)));
  struct Pair {
    Halves low, high;
  };

  const auto* values = (const typename Type::Element*)tensor + start;
  Doubles low_sum{}, high_sum{};
  Ints dropped{};
  for_each_vector(count, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    Floats x = Type::read(values + i, lanes);
    if (finite_only) {
      const Ints magnitude = to_bits(x) & kMagnitude;
      dropped = magnitude < kInfinity ? dropped : dropped + 1;
      x = magnitude < kInfinity ? x : Floats{};
    }
    const Pair pair = bit_cast<Pair>(x);
    const Doubles low = __builtin_convertvector(pair.low, Doubles), high = __builtin_convertvector(pair.high, Doubles);
    low_sum += low * low;
    high_sum += high * high;
  });

  Sum sum{0, double(count)};
  for (int i = 0; i < kLanes / 2; ++i) sum.squares += low_sum[i] + high_sum[i];
  for (int i = 0; i < kLanes; ++i) sum.count -= dropped[i];
  return sum;
}

}  // namespace
}  // namespace leanadam
