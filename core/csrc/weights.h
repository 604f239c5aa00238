// The weight modes. Mirrors weights.py.
#pragma once

#include "floats.h"
#include "noise.h"
#include "strip.h"

namespace leanadam {
namespace {

constexpr TensorSpec kNoTensor{Dtype::Other, Per::Element, 0};

template <class Type>
struct Nearest {
  static constexpr Dtype kDtype = Type::kDtype;
  static constexpr TensorSpec kExtra = kNoTensor;

  typename Type::Element* weights;

  Nearest(const Job& job, int64_t start) : weights((typename Type::Element*)job.weights + start) {}
  INLINE Floats read(int64_t i, auto lanes) const {
    prefetch(weights + i, lanes);
    return Type::read(weights + i, lanes);
  }
  INLINE void write(int64_t i, Floats x, Noise&, auto lanes) const { Type::write(weights + i, x, lanes); }
};

template <class Type>
struct Stochastic : Nearest<Type> {
  using Nearest<Type>::Nearest;
  INLINE void write(int64_t i, Floats x, Noise& noise, auto lanes) const {
    Type::write_stochastic(this->weights + i, x, noise.next(16, lanes), lanes);
  }
};

template <class Type>
struct Kahan : Nearest<Type> {
  static constexpr TensorSpec kExtra{Dtype::BF16, Per::Element, 1};

  uint16_t* errors;

  Kahan(const Job& job, int64_t start) : Nearest<Type>(job, start), errors((uint16_t*)job.extra + start) {}
  INLINE Floats read(int64_t i, auto lanes) const {
    prefetch(errors + i, lanes);
    const Floats weights = Nearest<Type>::read(i, lanes), error = BF16::read(errors + i, lanes);
    // Scaled up, not down, so that no subnormal arises under a zero weight.
    const Floats binade = from_bits(greatest(to_bits(weights) & kInfinity, splat(Type::kLeastNormal)));
    return abs(error) * (2 / from_bits(Type::kEpsilon)) <= binade ? weights + error : weights;
  }
  INLINE void write(int64_t i, Floats x, Noise& noise, auto lanes) const {
    BF16::write_stochastic(errors + i, x - Type::write(this->weights + i, x, lanes), noise.next(16, lanes), lanes);
  }
};

template <class Unsigned>
struct Remainder : Nearest<BF16> {
  static constexpr TensorSpec kExtra{Dtype::U8, Per::Element, sizeof(Unsigned)};
  static constexpr int kBits = 8 * sizeof(Unsigned), kDropped = 16 - kBits;

  Unsigned* remainders;

  Remainder(const Job& job, int64_t start) : Nearest(job, start), remainders((Unsigned*)job.extra + start) {}
  INLINE Floats read(int64_t i, auto lanes) const {
    prefetch(remainders + i, lanes);
    const Floats weights = Nearest::read(i, lanes);
    const Ints remainder = shift_left(load(remainders + i, lanes), 32 - kBits) >> 16;
    return from_bits(to_bits(weights) + where_positive(abs(weights), remainder));
  }
  INLINE void write(int64_t i, Floats x, Noise& noise, auto lanes) const {
    const Ints bits = add_to_bits(x, kDropped ? noise.next(kDropped, lanes) : Ints{});
    BF16::write_bits(weights + i, bits + 0x8000, lanes);
    store(remainders + i, low_bits<Unsigned>(bits >> kDropped), lanes);
  }
};

}  // namespace
}  // namespace leanadam
