// AdamW with Adafactor's second moment (Shazeer and Stern, 2018). Mirrors rules/factored.py.
#pragma once

#include "../formats/kinds.h"

namespace leanadam {
namespace {

struct AdamFactored {
  static constexpr const char* kName = "adam_factored";
  using Buffers = List<Factored>;

  float square_gain, square_decay, beta1, first_gain, reach, eps;

  static INLINE Floats within(Floats values, Floats bound) { return least(greatest(values, -bound), bound); }

  INLINE Floats update(Floats grad, Factored& moments) const {
    const Floats root = moments.root;
    moments.exp_avg = within(moments.exp_avg * beta1 + within(grad * square_gain, root) * first_gain, root * reach);
    return moments.exp_avg / (root + eps) + grad * 0.0f;
  }
};

}  // namespace
}  // namespace leanadam
