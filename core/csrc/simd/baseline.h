// The operations that lanes.h lists, for any processor.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "vectors.h"

namespace leanadam {
namespace {

constexpr bool kHasMasks = false;

INLINE Floats sqrt(Floats x) {
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
INLINE Doubles low_doubles(Floats x) { return Doubles{x[0], x[1]}; }
INLINE Doubles high_doubles(Floats x) { return Doubles{x[2], x[3]}; }
INLINE bool any_lane(Ints x) { return x[0] | x[1] | x[2] | x[3]; }
INLINE Floats greatest_magnitude(Floats so_far, Floats x) { return greatest(so_far, abs(x)); }
INLINE Ints with_top_byte(Ints x, Ints top) { return (x & 0xFFFFFF) | (top & ~0xFFFFFF); }
INLINE Floats where_nonzero(Ints codes, Floats x) { return codes != 0 ? x : Floats{}; }

template <class T>
INLINE Ints load_narrow(const T* p) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  Narrow narrow;
  std::memcpy(&narrow, p, sizeof narrow);
  return __builtin_convertvector(narrow, Ints);
}
template <class T>
INLINE void store_narrow(T* p, Ints x) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  const Narrow narrow = __builtin_convertvector(x, Narrow);
  std::memcpy(p, &narrow, sizeof narrow);
}
INLINE Ints load(const uint8_t* p) { return load_narrow(p); }
INLINE Ints load(const uint16_t* p) { return load_narrow(p); }
INLINE Ints load_high(const auto* p) { return shift_left(load(p), 32 - 8 * sizeof *p); }
INLINE void store(uint8_t* p, Ints x) { store_narrow(p, x); }
INLINE void store(uint16_t* p, Ints x) { store_narrow(p, x); }
INLINE void store_two(uint16_t* p, Ints a, Ints b) { store(p, a), store(p + kLanes, b); }
INLINE void store_high(uint16_t* p, Ints x) { store(p, shift_right(x, 16)); }
INLINE Bytes pack(Ints a, Ints b, Ints c, Ints d) {
#if defined(__SSE2__)
  return (Bytes)_mm_packus_epi16(_mm_packs_epi32((__m128i)a, (__m128i)b), _mm_packs_epi32((__m128i)c, (__m128i)d));
#else
  const Ints four[] = {a, b, c, d};
  uint8_t bytes[sizeof(Bytes)];
  for (int i = 0; i < 4; ++i) store(bytes + i * kLanes, least(four[i], splat(255)));
  return read_as<Bytes>(bytes);
#endif
}
INLINE Bytes spread(const uint8_t* p) { return Bytes{} + *p; }
INLINE Ints fold_pairs(Ints a, Ints b, auto combine) {
  return combine(Ints{a[0], a[2], b[0], b[2]}, Ints{a[1], a[3], b[1], b[3]});
}

}  // namespace
}  // namespace leanadam
