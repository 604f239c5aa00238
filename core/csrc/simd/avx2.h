// The operations that lanes.h lists, for AVX2 with F16C.
#pragma once

#include <immintrin.h>

#include "vectors.h"

namespace leanadam {
namespace {

constexpr bool kHasMasks = false;

INLINE __m128i low_half(Ints x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i high_half(Ints x) { return _mm256_extracti128_si256((__m256i)x, 1); }
INLINE __m128i narrow(Ints x) { return _mm_packus_epi32(low_half(x), high_half(x)); }

INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Doubles low_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
INLINE Doubles high_doubles(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
INLINE bool any_lane(Ints x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }
INLINE Floats greatest_magnitude(Floats so_far, Floats x) {
  return from_bits(greatest(to_bits(so_far), to_bits(abs(x))));
}
INLINE Ints with_top_byte(Ints x, Ints top) {
  return (Ints)_mm256_blendv_epi8((__m256i)x, (__m256i)top, (__m256i)splat(INT32_MIN));
}
INLINE Floats where_nonzero(Ints codes, Floats x) { return (Floats)_mm256_sign_epi32((__m256i)x, (__m256i)codes); }
INLINE Ints load_high(const uint8_t* p) {
  const __m256i bytes = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i*)p));
  return (Ints)_mm256_shuffle_epi8(bytes, (__m256i)(lane_numbers() << 24 | 0x808080));
}
INLINE Ints load_high(const uint16_t* p) {
  const __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p));
  return (Ints)_mm256_shuffle_epi8(bytes, (__m256i)(lane_numbers() * 0x02020000 + 0x01008080));
}
INLINE Ints load(const uint8_t* p) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p)); }
INLINE Ints load(const uint16_t* p) { return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)); }
INLINE void store(uint8_t* p, Ints x) { _mm_storel_epi64((__m128i*)p, _mm_packus_epi16(narrow(x), narrow(x))); }
INLINE void store(uint16_t* p, Ints x) { _mm_storeu_si128((__m128i*)p, narrow(x)); }
INLINE void store_two(uint16_t* p, Ints a, Ints b) {
  _mm256_storeu_si256((__m256i*)p, _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xD8));
}
INLINE void store_high(uint16_t* p, Ints x) {
  const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0F0E0B0A07060302));
  write_at(p, low_half((Ints)_mm256_permute4x64_epi64(halves, 0x08)));
}
INLINE Bytes pack(Ints a, Ints b, Ints c, Ints d) {
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packs_epi32((__m256i)a, (__m256i)b), _mm256_packs_epi32((__m256i)c, (__m256i)d));
  return (Bytes)_mm256_permutevar8x32_epi32(bytes, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
}
INLINE Bytes spread(const uint8_t* p) {
  return (Bytes)_mm256_shuffle_epi8(_mm256_set1_epi16(read_as<int16_t>(p)), (__m256i)(lane_numbers() / 4 * 0x01010101));
}
INLINE Ints fold_pairs(Ints a, Ints b, auto combine) {
  const Ints mixed =
      combine((Ints)_mm256_shuffle_ps((Floats)a, (Floats)b, 0x88), (Ints)_mm256_shuffle_ps((Floats)a, (Floats)b, 0xDD));
  return (Ints)_mm256_permute4x64_epi64((__m256i)mixed, 0xD8);
}

#define LEANADAM_CONVERTS_FP16
INLINE Floats from_fp16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Halves load_signed(const uint8_t* p) { return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p)); }
INLINE void store_fp16(uint16_t* p, Floats x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, 0)); }

}  // namespace
}  // namespace leanadam
