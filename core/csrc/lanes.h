// Vectors as wide as the instruction set's registers. The compiler's vector extensions do the arithmetic; this file
// adds the few operations that they lack or compile badly, and is the only one that names an instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

namespace leanadam {
// Nothing in a kernel has external linkage, or the linker might give the baseline a copy compiled for AVX-512.
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

INLINE Ints to_bits(Floats x) { return (Ints)x; }
INLINE Floats from_bits(Ints x) { return (Floats)x; }
INLINE int32_t to_bits(float x) { return bit_cast<int32_t>(x); }
INLINE float from_bits(int32_t x) { return bit_cast<float>(x); }
INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
INLINE Ints splat(int32_t x) { return Ints{} + x; }
INLINE Floats splat(float x) { return from_bits(splat(to_bits(x))); }
INLINE Ints shift_left(Ints x, int bits) { return (Ints)((Words)x << bits); }
INLINE Ints shift_right(Ints x, int bits) { return (Ints)((Words)x >> bits); }
INLINE Ints wrapping_add(Ints a, Ints b) { return (Ints)((Words)a + (Words)b); }

template <class T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

INLINE Words lane_numbers() {
  Words numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

#if defined(__AVX512F__)

INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Doubles low_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
INLINE Doubles high_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
INLINE int32_t greatest_lane(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }
INLINE Ints load(const uint8_t* p) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints load(const uint16_t* p) { return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)); }
INLINE void store(uint8_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE void store(uint16_t* p, Ints x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void store_four(uint8_t* p, Ints a, Ints b, Ints c, Ints d) {
  const __m512i bytes =
      _mm512_packus_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b), _mm512_packs_epi32((__m512i)c, (__m512i)d));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  _mm512_storeu_si512(p, _mm512_permutexvar_epi32((__m512i)order, bytes));
}

#define LEANADAM_CONVERTS_FP16
INLINE Floats load_fp16(const uint16_t* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
INLINE void store_fp16(uint16_t* p, Floats x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, 0)); }

#elif defined(__AVX2__)

INLINE __m128i low_half(Ints x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i high_half(Ints x) { return _mm256_extracti128_si256((__m256i)x, 1); }
INLINE __m128i narrow(Ints x) { return _mm_packus_epi32(low_half(x), high_half(x)); }

INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Doubles low_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
INLINE Doubles high_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
INLINE int32_t greatest_lane(Ints x) {
  __m128i y = _mm_max_epi32(low_half(x), high_half(x));
  y = _mm_max_epi32(y, _mm_shuffle_epi32(y, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(y, _mm_shuffle_epi32(y, 0xB1)));
}
INLINE Ints load(const uint8_t* p) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE Ints load(const uint16_t* p) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE void store(uint8_t* p, Ints x) { _mm_storel_epi64((__m128i*)p, _mm_packus_epi16(narrow(x), narrow(x))); }
INLINE void store(uint16_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, narrow(x)); }
INLINE void store_four(uint8_t* p, Ints a, Ints b, Ints c, Ints d) {
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b), _mm256_packs_epi32((__m256i)c, (__m256i)d));
  _mm256_storeu_si256((__m256i*)p, _mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
}

#define LEANADAM_CONVERTS_FP16
INLINE Floats load_fp16(const uint16_t* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
INLINE void store_fp16(uint16_t* p, Floats x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, 0)); }

#else

INLINE Floats sqrt(Floats x) {
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
INLINE Doubles low_doubles(Floats x) { return Doubles{x[0], x[1]}; }
INLINE Doubles high_doubles(Floats x) { return Doubles{x[2], x[3]}; }
INLINE int32_t greatest_lane(Ints x) { return greatest(greatest(x[0], x[1]), greatest(x[2], x[3])); }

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
INLINE void store(uint8_t* p, Ints x) { store_narrow(p, x); }
INLINE void store(uint16_t* p, Ints x) { store_narrow(p, x); }
INLINE void store_four(uint8_t* p, Ints a, Ints b, Ints c, Ints d) {
#if defined(__SSE2__)
  _mm_storeu_si128((__m128i*)p,
                   _mm_packus_epi16(_mm_packs_epi32((__m128i)a, (__m128i)b), _mm_packs_epi32((__m128i)c, (__m128i)d)));
#else
  const Ints four[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) store(p + i * kLanes, least(four[i], splat(255)));
#endif
}

#endif

// A narrow load extends with zeros. A narrow store needs values that fit, but `store_four` saturates.

// Prepares the low bits of `x` for a narrow store, which only with AVX-512 drops the others by itself.
template <class T>
INLINE Ints low_bits(Ints x) {
  return kLanes == 16 ? x : x & ((1 << 8 * sizeof(T)) - 1);
}

INLINE Ints load(const int32_t* p) {
  Ints x;
  std::memcpy(&x, (const void*)p, sizeof x);
  return x;
}
INLINE Floats load(const float* p) { return from_bits(load((const int32_t*)p)); }
INLINE void store(int32_t* p, Ints x) { std::memcpy((void*)p, &x, sizeof x); }
INLINE void store(float* p, Floats x) { std::memcpy((void*)p, &x, sizeof x); }

// Calls `body(i, lanes)` for each vector of a range. `lanes` is `All`, or an int for the ragged end.
struct All {};
INLINE void for_each_vector(int64_t start, int64_t stop, auto body) {
  for (; start + kLanes <= stop; start += kLanes) body(start, All{});
  if (__builtin_expect(start < stop, 0)) body(start, int(stop - start));
}
INLINE void for_each_vector(int64_t count, auto body) { for_each_vector(0, count, body); }

// One of four vectors in a row, which share one check of the random stream and one prefetch for each cache line.
constexpr int kFour = 4 * kLanes;
template <int kIndex>
struct OfFour : All {};

// As `for_each_vector`, but by fours if `start` is a multiple of them in the random stream.
INLINE void for_each_vector(bool by_fours, int64_t start, int64_t stop, auto body) {
  for (; by_fours && start + kFour <= stop; start += kFour) {
    body(start, OfFour<0>{}), body(start + kLanes, OfFour<1>{});
    body(start + 2 * kLanes, OfFour<2>{}), body(start + 3 * kLanes, OfFour<3>{});
  }
  for_each_vector(start, stop, body);
}

template <class T>
INLINE auto load(const T* p, All) {
  return load(p);
}
template <class T, class Vector>
INLINE void store(T* p, Vector x, All) {
  store(p, x);
}

// The missing lanes read as zeros.
template <class T>
INLINE auto load(const T* p, int lanes) {
  T padded[kLanes] = {};
  std::memcpy(padded, p, lanes * sizeof(T));
  return load(padded);
}
template <class T, class Vector>
INLINE void store(T* p, Vector x, int lanes) {
  T padded[kLanes];
  store(padded, x);
  std::memcpy(p, padded, lanes * sizeof(T));
}

// Stores `produce(i, lanes)` for each vector of a range. Bytes saturate, and are packed four vectors at a time.
template <class T, class Produce>
INLINE void store_each(bool by_fours, T* p, int64_t start, int64_t stop, Produce produce) {
  for (; by_fours && start + kFour <= stop; start += kFour) {
    const Ints a = produce(start, OfFour<0>{}), b = produce(start + kLanes, OfFour<1>{});
    const Ints c = produce(start + 2 * kLanes, OfFour<2>{}), d = produce(start + 3 * kLanes, OfFour<3>{});
    if constexpr (sizeof(T) == 1) {
      store_four(p + start, a, b, c, d);
    } else {
      store(p + start, a), store(p + start + kLanes, b), store(p + start + 2 * kLanes, c),
          store(p + start + 3 * kLanes, d);
    }
  }
  for_each_vector(start, stop, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const Ints x = produce(i, lanes);
    store(p + i, sizeof(T) == 1 ? least(x, splat(255)) : x, lanes);
  });
}

}  // namespace
}  // namespace leanadam
