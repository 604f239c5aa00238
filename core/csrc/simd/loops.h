// Loops over vectors, and the ragged ends of ranges.
#pragma once

#include "lanes.h"

namespace leanadam {
namespace {

// A loop calls `body(i, lanes)` for each vector. `lanes` is an int for a ragged end, and otherwise one of these.
struct All {};
template <int kIndex>
struct OfFour : All {};

// Any range of elements.
struct Vectors {
  int64_t start, stop;
};

// A range that is not empty and goes four vectors at a time, which fill a vector with bytes and share their prefetches.
constexpr int kFour = 4 * kLanes;
struct Fours {
  int64_t start, stop;
};

INLINE void for_each_vector(Vectors range, auto body) {
  auto [i, stop] = range;
  for (; i + kLanes <= stop; i += kLanes) body(i, All{});
  if (__builtin_expect(i < stop, 0)) body(i, int(stop - i));
}

INLINE void for_each_vector(Fours range, auto body) {
  auto [i, stop] = range;
  do {
    body(i, OfFour<0>{}), body(i + kLanes, OfFour<1>{});
    body(i + 2 * kLanes, OfFour<2>{}), body(i + 3 * kLanes, OfFour<3>{});
  } while ((i += kFour) < stop);
}

INLINE auto load(const auto* p, All) { return load(p); }
INLINE Ints load_high(const auto* p, All) { return load_high(p); }
INLINE void store(auto* p, auto x, All) { store(p, x); }
INLINE void store_high(uint16_t* p, Ints x, All) { store_high(p, x); }

// The missing lanes read as zeros.
template <class T>
INLINE auto load(const T* p, int lanes) {
  T padded[kLanes] = {};
  std::memcpy(padded, p, lanes * sizeof(T));
  return load(padded);
}
INLINE Ints load_high(const auto* p, int lanes) { return shift_left(load(p, lanes), 32 - 8 * sizeof *p); }
template <class T>
INLINE void store(T* p, auto x, int lanes) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(p, padded, lanes * sizeof(T));
}
INLINE void store_high(uint16_t* p, Ints x, int lanes) { store(p, shift_right(x, 16), lanes); }

// Each of up to `kCount` vectors has its lanes combined. With `kLanes` of them, each gets one lane of the result.
template <int kCount = kLanes>
INLINE Ints fold_each(const Ints* vectors, int count, auto combine) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = kCount / 2;
    const Ints low = fold_each<kHalf>(vectors, count, combine);
    return fold_pairs(low, count > kHalf ? fold_each<kHalf>(vectors + kHalf, count - kHalf, combine) : low, combine);
  }
}

[[maybe_unused]] NOINLINE Ints greatest_of_each(const Ints* vectors, int count) {
  return fold_each(vectors, count, [](Ints a, Ints b) INLINE_LAMBDA { return greatest(a, b); });
}

// Stores the codes of one loop's vectors, packing those of a four together. Bytes saturate, and then go through
// `finish(bytes, old_bytes)`, which is four times cheaper on packed ones.
template <class Code>
class Packer {
  Code* const codes;
  Ints held[3]{};

 public:
  explicit Packer(Code* codes) : codes(codes) {}

  INLINE void put(int64_t i, Ints x, auto lanes) {
    put(i, x, lanes, [](auto bytes, auto) INLINE_LAMBDA { return bytes; });
  }
  INLINE void put(int64_t i, Ints x, auto lanes, auto finish) {
    store(codes + i, sizeof(Code) == 1 ? finish(least(x, splat(255)), load(codes + i, lanes)) : x, lanes);
  }
  template <int kIndex, class Finish>
  INLINE void put(int64_t i, Ints x, OfFour<kIndex>, Finish finish) {
    Code* const first = codes + i - kIndex * kLanes;
    if constexpr (kIndex < 3) {
      held[kIndex] = x;
    } else if constexpr (sizeof(Code) == 1) {
      write_at(first, finish(pack(held[0], held[1], held[2], x), read_as<Bytes>(first)));
    } else {
      store_two(first, held[0], held[1]), store_two(first + 2 * kLanes, held[2], x);
    }
  }
};

}  // namespace
}  // namespace leanadam
