// The two stages of a rule that has a transform. See rules/transform.py.
#pragma once

#include "../simd/floats.h"
#include "strip.h"

namespace leanadam {
namespace {

// Gives the rule's direction, and leaves its buffers as they were.
template <class Rule>
struct Proposal : Rule {
  static constexpr const char* kName = Rule::kProposalName;
  static constexpr bool kOnlyProposes = true;

  INLINE Floats update(Floats grad, auto... buffers) const { return Rule::update(grad, buffers...); }
};

// Puts the transformed direction in place of the rule's own, but for the elements that are not finite.
NOINLINE void take_transformed(const Job& job, const Strip& strip, float* directions) {
  const uint16_t* given = job.direction + strip.start;
  for_each_vector(Vectors{0, strip.size}, [=](int64_t i, auto lanes) INLINE_LAMBDA {
    prefetch(given, i, lanes);
    store(directions + i, BF16::read(given + i, lanes) + load(directions + i) * 0.0f);
  });
}

}  // namespace
}  // namespace leanadam
