// The weight modes. Mirrors weights.py.
#pragma once

#include "run/strip.h"
#include "simd/floats.h"
#include "simd/noise.h"

namespace leanadam {
namespace {

constexpr TensorSpec kNoTensor{Dtype::Other, Per::Element, 0};

template <class Type>
struct Nearest {
  static constexpr Dtype kDtype = Type::kDtype;
  static constexpr TensorSpec kExtra = kNoTensor;
  static constexpr bool kTakesNoise = false;

  typename Type::Element* weights;

  Nearest(const Job& job, int64_t start) : weights((typename Type::Element*)job.weights + start) {}
  INLINE Floats read(int64_t i, auto lanes) const { return Type::read(weights + i, lanes); }
  INLINE void write(int64_t i, Floats x, Ints, auto lanes) const { Type::write(weights + i, x, lanes); }
};

template <class Type>
struct Stochastic : Nearest<Type> {
  static constexpr bool kTakesNoise = true;

  using Nearest<Type>::Nearest;
  INLINE void write(int64_t i, Floats x, Ints noise, auto lanes) const {
    Type::write_stochastic(this->weights + i, x, low_bits(noise, 16), lanes);
  }
};

template <class Type>
struct Kahan : Nearest<Type> {
  static constexpr TensorSpec kExtra{Dtype::BF16, Per::Element, 1};
  static constexpr bool kTakesNoise = true;

  uint16_t* errors;

  Kahan(const Job& job, int64_t start) : Nearest<Type>(job, start), errors((uint16_t*)job.extra + start) {}
  INLINE Floats read(int64_t i, auto lanes) const {
    prefetch(errors, i, lanes);
    const Floats weights = Nearest<Type>::read(i, lanes), error = BF16::read(errors + i, lanes);
    // Scaled up, not down, so that no subnormal arises under a zero weight.
    const Floats binade = from_bits(greatest(to_bits(weights) & kInfinity, splat(Type::kLeastNormal)));
    return abs(error) * (2 / from_bits(Type::kEpsilon)) <= binade ? weights + error : weights;
  }
  INLINE void write(int64_t i, Floats x, Ints noise, auto lanes) const {
    BF16::write_stochastic(errors + i, x - Type::write(this->weights + i, x, lanes), low_bits(noise, 16), lanes);
  }
};

template <class Unsigned>
struct Remainder : Nearest<BF16> {
  static constexpr TensorSpec kExtra{Dtype::U8, Per::Element, sizeof(Unsigned)};
  static constexpr int kBits = 8 * sizeof(Unsigned), kDropped = 16 - kBits;
  static constexpr bool kTakesNoise = kDropped > 0;

  Unsigned* remainders;

  Remainder(const Job& job, int64_t start) : Nearest(job, start), remainders((Unsigned*)job.extra + start) {}
  INLINE Floats read(int64_t i, auto lanes) const {
    prefetch(remainders, i, lanes);
    const Floats weights = Nearest::read(i, lanes);
    const Ints remainder = shift_left(load(remainders + i, lanes), 32 - kBits) >> 16;
    return from_bits(to_bits(weights) + where_positive(abs(weights), remainder));
  }
  INLINE void write(int64_t i, Floats x, Ints noise, auto lanes) const {
    const Ints bits = add_to_bits(x, low_bits(noise, kDropped));
    store_high(weights + i, bits + 0x8000, lanes);
    store(remainders + i, low_bits(bits >> kDropped, kBits), lanes);
  }
};

template <class Mode>
void read_weights(const Job& job, const Strip& strip, float* values) {
  const Mode mode(job, strip.start);
  for_each_vector(Vectors{0, strip.size},
                  [&](int64_t i, auto lanes) INLINE_LAMBDA { store(values + i, mode.read(i, lanes)); });
}

// How every rule ends.
template <class Mode>
void move_weights(const Job& job, const Strip& strip, const float* directions, Noise& noise) {
  const Mode mode(job, strip.start);
  const float decay = job.scalars.decay, step_size = job.scalars.step_size;
  const auto move = [=](int64_t i, auto lanes, Ints words = Ints{}) INLINE_LAMBDA {
    mode.write(i, mode.read(i, lanes) * decay - load(directions + i) * step_size, words, lanes);
  };
  if constexpr (Mode::kTakesNoise) {
    move_to(noise, strip);
    with_range(strip, [&](auto range) INLINE_LAMBDA { for_each_vector(range, noise, move); });
  } else {
    with_range(strip, [&](auto range) INLINE_LAMBDA { for_each_vector(range, move); });
  }
}

template <class Mode>
constexpr WeightMode weight_mode(int id) {
  return {id, Mode::kDtype, Mode::kExtra, read_weights<Mode>, move_weights<Mode>};
}

}  // namespace
}  // namespace leanadam
