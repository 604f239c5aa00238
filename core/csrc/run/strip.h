// The unit of work: few enough elements to stay in L1 from one pass to the next.
#pragma once

#include "../simd/loops.h"
#include "job.h"

namespace leanadam {

constexpr int kMostBlocks = kLargestBlock / kSmallestBlock;

// Where a later strip's part of a tensor of floats starts.
struct Upcoming {
  uintptr_t address;
  int64_t element_bytes;
};

// Whole blocks that follow one another, both in memory and in the random stream.
struct Strip {
  int64_t start, row, column, first_block;
  uint64_t first;  // the index of its first element in the random stream
  int size, blocks;
  bool by_fours;                // whether `first` and all the bounds are multiples of four vectors
  Upcoming weights;             // for a format's pass to prefetch: their own is too short to hide the wait
  int bounds[kMostBlocks + 1];  // of its blocks, counted from its start
};

namespace {

// A value for each element of a strip. The odd lines keep neighbouring arrays off each other's cache sets.
struct alignas(64) Scratch {
  float values[kLargestBlock + 208];

  INLINE operator float*() { return values; }
};

// Calls `body(range)` with the best kind of range for the whole strip.
INLINE void with_range(const Strip& strip, auto body) {
  strip.by_fours ? body(Fours{0, strip.size}) : body(Vectors{0, strip.size});
}

// Calls `body(block, range)`.
template <class Range = Vectors>
INLINE void for_each_block(const Strip& strip, auto body) {
  int64_t block = 0;
  const int64_t blocks = strip.blocks;
  do body(block, Range{strip.bounds[block], strip.bounds[block + 1]});
  while (++block < blocks);
}

// Passes take turns, so each reads its tensors in a burst, which the hardware's prefetcher can't keep ahead of.
// A function that only prefetches must be inlined, or GCC drops the call.
constexpr int kBytesAhead = 3072;

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void*)address); }

// Asks for what lies `ahead` elements past element `i`, once for each cache line if the loop allows.
template <class T>
INLINE void prefetch(const T* tensor, int64_t i, auto, int ahead = kBytesAhead / sizeof(T)) {
  prefetch(uintptr_t(tensor) + (i + ahead) * sizeof(T));
}
template <class T, int kIndex>
INLINE void prefetch(const T* tensor, int64_t i, OfFour<kIndex>, int ahead = kBytesAhead / sizeof(T)) {
  if (kIndex * kLanes * sizeof(T) % 64 == 0) prefetch(tensor, i, All{}, ahead);
}

INLINE void prefetch(Upcoming tensor, int64_t i, auto) { prefetch(tensor.address + i * tensor.element_bytes); }
template <int kIndex>
INLINE void prefetch(Upcoming tensor, int64_t i, OfFour<kIndex>) {
  constexpr int kPast = kIndex * kLanes;
  const bool is_new_line = kPast * 4 % 64 == 0 && (kIndex < 2 || tensor.element_bytes == 4);
  if (is_new_line) prefetch(tensor.address + (i - kPast) * tensor.element_bytes + kPast * 4);
}

}  // namespace
}  // namespace leanadam
