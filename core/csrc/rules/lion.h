// Lion (Chen et al., 2023). Mirrors rules/lion.py.
#pragma once

#include "../formats/kinds.h"
#include "../simd/floats.h"

namespace leanadam {
namespace {

struct Lion {
  static constexpr const char* kName = "lion";
  using Buffers = List<Signed>;

  float beta1, first_gain, beta2, second_gain;

  INLINE Floats update(Floats grad, Signed& exp_avg) const {
    const Floats mixed = exp_avg.value * beta1 + grad * first_gain;
    exp_avg.value = exp_avg.value * beta2 + grad * second_gain;
    return abs(mixed) > 0 ? with_sign_of(splat(1.0f), to_bits(mixed)) : mixed;
  }
};

}  // namespace
}  // namespace leanadam
