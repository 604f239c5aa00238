// The operations that lanes.h lists, for AVX-512 (F, BW, DQ and VL).
#pragma once

#include <immintrin.h>

#include "vectors.h"

namespace leanadam {
namespace {

constexpr bool kHasMasks = true;

INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Doubles low_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
INLINE Doubles high_doubles(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
INLINE bool any_lane(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }
INLINE Floats greatest_magnitude(Floats so_far, Floats x) { return _mm512_range_ps(so_far, x, 0b1011); }
INLINE Ints with_top_byte(Ints x, Ints top) {
  return (Ints)_mm512_ternarylogic_epi32((__m512i)top, (__m512i)x, (__m512i)splat(0xFFFFFF), 0xD8);
}
INLINE Floats where_nonzero(Ints codes, Floats x) { return codes != 0 ? x : Floats{}; }
INLINE Ints load_high(const uint8_t* p) {
  const __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)p));
  return (Ints)_mm512_shuffle_epi8(bytes, (__m512i)(lane_numbers() << 24 | 0x808080));
}
INLINE Ints load_high(const uint16_t* p) {
  const __m512i halves = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i*)p));
  return (Ints)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lane_numbers() << 16), halves);
}
INLINE Ints load(const uint8_t* p) { return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE Ints load(const uint16_t* p) { return (Ints)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)); }
INLINE void store(uint8_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE void store(uint16_t* p, Ints x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void store_two(uint16_t* p, Ints a, Ints b) {
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  _mm512_storeu_si512(p, _mm512_permutexvar_epi64(order, _mm512_packus_epi32((__m512i)a, (__m512i)b)));
}
INLINE void store_high(uint16_t* p, Ints x) {
  const __m512i order =
      _mm512_castsi256_si512((__m256i)Halves{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31});
  write_at(p, _mm512_castsi512_si256(_mm512_permutexvar_epi16(order, (__m512i)x)));
}
INLINE Bytes pack(Ints a, Ints b, Ints c, Ints d) {
  const __m512i bytes =
      _mm512_packus_epi16(_mm512_packs_epi32((__m512i)a, (__m512i)b), _mm512_packs_epi32((__m512i)c, (__m512i)d));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Bytes)_mm512_permutexvar_epi32((__m512i)order, bytes);
}
INLINE Bytes spread(const uint8_t* p) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)splat(read_as<int32_t>(p)), (__m512i)(lane_numbers() / 4 * 0x01010101));
}
INLINE Ints fold_pairs(Ints a, Ints b, auto combine) {
  return combine((Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(lane_numbers() * 2), (__m512i)b),
                 (Ints)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(lane_numbers() * 2 + 1), (__m512i)b));
}

#define LEANADAM_CONVERTS_FP16
INLINE Floats from_fp16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Halves load_signed(const uint8_t* p) { return (Halves)_mm256_cvtepi8_epi16(read_as<__m128i>(p)); }
INLINE void store_fp16(uint16_t* p, Floats x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, 0)); }

}  // namespace
}  // namespace leanadam
