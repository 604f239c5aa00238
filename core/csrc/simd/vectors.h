// Vectors as wide as the instruction set's registers, and what the compiler's vector extensions do well with them.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __OPTIMIZE__
#define INLINE_LAMBDA __attribute__((always_inline))
#else
#define INLINE_LAMBDA  // which keeps a debug build quick
#endif
#define INLINE inline INLINE_LAMBDA
#define NOINLINE __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define UNROLL(count) PRAGMA(unroll count)
#else
#define UNROLL(count) PRAGMA(GCC unroll count)
#endif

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
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef int16_t Halves __attribute__((vector_size(2 * kLanes)));

template <class T>
INLINE T read_as(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}
INLINE void write_at(void* p, auto value) { std::memcpy(p, &value, sizeof value); }

// Keeps the compiler from picking an array's items out of registers, or putting them together there: loads cost less.
template <class Array>
INLINE void in_memory(Array& array) {
  asm("" : "+m"(array));
}

INLINE Ints load(const int32_t* p) { return read_as<Ints>(p); }
INLINE Floats load(const float* p) { return read_as<Floats>(p); }
INLINE void store(int32_t* p, Ints x) { write_at(p, x); }
INLINE void store(float* p, Floats x) { write_at(p, x); }

INLINE Ints to_bits(Floats x) { return (Ints)x; }
INLINE Floats from_bits(Ints x) { return (Floats)x; }
INLINE int32_t to_bits(float x) { return read_as<int32_t>(&x); }
INLINE float from_bits(int32_t x) { return read_as<float>(&x); }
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

INLINE Floats abs(Floats x) { return from_bits(to_bits(x) & INT32_MAX); }
INLINE Ints clamp(Ints x, int32_t low, int32_t high) { return greatest(least(x, splat(high)), splat(low)); }

// No instruction set divides integer vectors, and fp64 is exact for them.
INLINE Ints divide(Ints a, Ints b) {
  int32_t quotients[kLanes];
  for (int i = 0; i < kLanes; ++i) quotients[i] = int32_t(double(a[i]) / b[i]);
  return load(quotients);
}

INLINE Words lane_numbers() {
  Words numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}
INLINE Ints first_lanes(int count) { return (Ints)lane_numbers() < count; }

}  // namespace
}  // namespace leanadam
