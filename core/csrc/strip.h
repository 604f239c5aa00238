// The unit of work: few enough elements to stay in L1 from one pass to the next.
#pragma once

#include "job.h"
#include "lanes.h"

namespace leanadam {

struct Strip {
  int64_t start, first_block;
  int size;
  uint64_t first;  // the index of its first element in the random stream
  bool by_fours;   // whether that and the block size allow loops over four vectors at a time
  uint64_t weight_key;
  // The updated moments, in `Scratch` or wherever the format has them as fp32, and the roots that divide the step.
  float *exp_avg, *exp_avg_sq, *max_exp_avg_sq, *roots;
};

namespace {

struct alignas(64) Scratch {
  static constexpr int kLength = kLargestBlock + 208;  // the odd lines keep the arrays off each other's cache sets
  float exp_avg[kLength], exp_avg_sq[kLength], max_exp_avg_sq[kLength], roots[kLength], grad[kLength];
};

// Each tensor is read in only one pass, in bursts that the hardware's prefetcher can't keep ahead of.
INLINE void prefetch(const auto* address, auto) {
  constexpr int kBytesAhead = 3072;
  __builtin_prefetch((const void*)(uintptr_t(address) + kBytesAhead));
}
template <class T, int kIndex>
INLINE void prefetch(const T* address, OfFour<kIndex>) {
  if (kIndex * kLanes * sizeof(T) % 64 == 0) prefetch(address, All{});
}

}  // namespace
}  // namespace leanadam
