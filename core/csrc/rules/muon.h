// The part of Muon (Jordan et al., 2024) that goes element by element. Mirrors rules/muon.py.
#pragma once

#include "../formats/kinds.h"
#include "../simd/floats.h"

namespace leanadam {
namespace {

struct Muon {
  static constexpr const char *kName = "muon", *kProposalName = "muon_proposal";
  static constexpr float kGreatestGradient = 0x1p48f;
  using Buffers = List<Signed>;

  float grad_scale, momentum, gain, momentum_share, grad_share;

  INLINE Floats update(Floats grad, Signed& buffer) const {
    grad = grad * grad_scale;
    const Floats usable = abs(grad) <= kGreatestGradient ? grad : Floats{};
    buffer.value = buffer.value * momentum + usable * gain;
    return buffer.value * momentum_share + usable * grad_share + grad * 0.0f;
  }
};

}  // namespace
}  // namespace leanadam
