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
  INLINE Floats read(int i, auto lanes) const {
    prefetch(weights + i);
    return Type::read(weights + i, lanes);
  }
  INLINE void write(int i, Floats x, Noise&, auto lanes) const { Type::write(weights + i, x, lanes); }
};

template <class Type>
struct Stochastic : Nearest<Type> {
  using Nearest<Type>::Nearest;
  INLINE void write(int i, Floats x, Noise& noise, auto lanes) const {
    Type::write_stochastic(this->weights + i, x, noise.next(16), lanes);
  }
};

}  // namespace
}  // namespace leanadam
