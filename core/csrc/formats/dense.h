// Mirrors formats/dense.py.
#pragma once

#include "../rule.h"

namespace leanadam {
namespace {

// The rule works on the stored moments themselves.
class Fp32State {
  const Job& job;

 public:
  static constexpr Dtype kDtype = Dtype::F32;

  explicit Fp32State(const Job& job) : job(job) {}

  INLINE void advance(Strip& strip, const auto averages) {
    float* exp_avg = strip.exp_avg = (float*)job.state[0] + strip.start;
    float* exp_avg_sq = strip.exp_avg_sq = (float*)job.state[1] + strip.start;
    for_each_vector(strip.size, [=](int i, auto lanes) INLINE_LAMBDA {
      prefetch(exp_avg + i), prefetch(exp_avg_sq + i);
      const Moments moments = averages(i, {load(exp_avg + i, lanes), load(exp_avg_sq + i, lanes)}, lanes);
      store(exp_avg + i, moments.exp_avg, lanes);
      store(exp_avg_sq + i, moments.exp_avg_sq, lanes);
    });
  }
  void decode_maximum(Strip& strip) { strip.max_exp_avg_sq = (float*)job.state[2] + strip.start; }
  void encode(const Strip&) {}
};

template <class State>
constexpr Format dense_format(int id) {
  constexpr TensorSpec moment{State::kDtype, Per::Element, 1};
  // Short strips keep all four streams of memory moving at once.
  return {id, false, 128, 2, 3, {moment, moment, moment}, update_strips<State>};
}

}  // namespace
}  // namespace leanadam
