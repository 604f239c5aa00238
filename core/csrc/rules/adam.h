// Adam (Kingma and Ba, 2015) and AMSGrad (Reddi, Kale and Kumar, 2018). The host has folded the bias corrections into
// `eps` and the step size.
#pragma once

#include "../formats/kinds.h"

namespace leanadam {
namespace {

struct Adam {
  static constexpr const char* kName = "adam";
  using Buffers = List<AdamPair>;

  float grad_scale, l2, beta1, first_gain, beta2, second_gain, eps;

  bool has_penalty() const { return l2 != 0; }
  INLINE Floats with_penalty(Floats grad, Floats weights) const { return grad * grad_scale + weights * l2; }

  INLINE void average(Floats grad, AdamPair& moments) const {
    const Floats scaled = grad * second_gain;
    moments = {moments.exp_avg * beta1 + grad * first_gain, moments.exp_avg_sq * beta2 + scaled * scaled};
  }

  INLINE Floats update(Floats grad, AdamPair& moments) const {
    average(grad, moments);
    return moments.exp_avg / (sqrt(moments.exp_avg_sq) + eps);
  }
};

struct AmsGrad : Adam {
  using Buffers = List<AdamPair, Positive>;

  INLINE Floats update(Floats grad, AdamPair& moments, Positive& largest) const {
    average(grad, moments);
    largest.value = largest.value >= moments.exp_avg_sq ? largest.value : moments.exp_avg_sq;
    return moments.exp_avg / (sqrt(largest.value) + eps);
  }
};

}  // namespace
}  // namespace leanadam
