// The kinds of buffer, which are all that rules and formats know of each other. Each holds a vector of elements.
//
// A codec stores one kind. It is made from a job and its own tensors, which it lists in `kTensors`. For each strip:
//   open(strip)          of a rule's first buffer: comes before anything else
//   update(strip, rule)  of the first buffer: decodes each vector, and keeps `rule(i, vector, lanes)`
//   decode(strip)        of a second buffer: returns the strip's values, for the rule to change in place
//   encode(strip)        stores what the rule left
// The first buffer's codec sets `kStripSize`, and prefetches the weights. A second's is also given the first's when it
// is made, since it may code its buffer relative to that one.
#pragma once

#include "../run/strip.h"
#include "../simd/noise.h"

namespace leanadam {
namespace {

// A gradient's running mean and mean square, which a format may code together.
struct AdamPair {
  static constexpr Use kUses[] = {kForExpAvg, kForExpAvgSq};
  Floats exp_avg, exp_avg_sq;
};

struct Positive {
  static constexpr Use kUses[] = {kForExpAvgSq};
  Floats value;
};

// A momentum alone.
struct Signed {
  static constexpr Use kUses[] = {kForExpAvg};
  Floats value;
};

// Adam's first moment, and the root of the second, which comes from this step's factors. The rule only reads that.
struct Factored {
  Floats exp_avg, root;
};

template <class... Items>
struct List {};

// A format's id in checkpoints, and its codecs. The first serves a rule's first buffer.
template <int kId, class... Codecs>
struct Format {};

}  // namespace
}  // namespace leanadam
