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
  static constexpr int kStripSize = 128;  // short strips keep all four streams of memory moving at once

  explicit Fp32State(const Job& job) : job(job) {}

  INLINE void advance(Strip& strip, const auto averages) {
    float* exp_avg = strip.exp_avg = (float*)job.state[0] + strip.start;
    float* exp_avg_sq = strip.exp_avg_sq = (float*)job.state[1] + strip.start;
    for_each_vector(strip.size, [=](int64_t i, auto lanes) INLINE_LAMBDA {
      prefetch(exp_avg + i, lanes), prefetch(exp_avg_sq + i, lanes);
      const Moments moments = averages(i, {load(exp_avg + i, lanes), load(exp_avg_sq + i, lanes)}, lanes);
      store(exp_avg + i, moments.exp_avg, lanes);
      store(exp_avg_sq + i, moments.exp_avg_sq, lanes);
    });
  }
  void decode_maximum(Strip& strip) { strip.max_exp_avg_sq = (float*)job.state[2] + strip.start; }
  void encode(const Strip&) {}
};

class Bf16State {
  const Job& job;
  const uint64_t first_key, second_key;

  INLINE uint16_t* stored(int moment, const Strip& strip) const { return (uint16_t*)job.state[moment] + strip.start; }

  INLINE void encode(int moment, const Strip& strip, const float* values, uint64_t key) {
    uint16_t* target = stored(moment, strip);
    Noise noise(key, strip.first);
    for_each_vector(strip.by_fours, 0, strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      BF16::write_stochastic(target + i, load(values + i), noise.next(16, lanes), lanes);
    });
  }

 public:
  static constexpr Dtype kDtype = Dtype::BF16;
  static constexpr int kStripSize = 256;

  explicit Bf16State(const Job& job)
      : job(job),
        first_key(noise_key(job, job.step + 1, kForExpAvg)),
        second_key(noise_key(job, job.step + 1, kForExpAvgSq)) {}

  INLINE void advance(const Strip& strip, const auto averages) {
    const uint16_t *first = stored(0, strip), *second = stored(1, strip);
    float *exp_avg = strip.exp_avg, *exp_avg_sq = strip.exp_avg_sq;
    for_each_vector(strip.size, [=](int64_t i, auto lanes) INLINE_LAMBDA {
      prefetch(first + i, lanes), prefetch(second + i, lanes);
      const Moments moments = averages(i, {BF16::read(first + i, lanes), BF16::read(second + i, lanes)}, lanes);
      store(exp_avg + i, moments.exp_avg);
      store(exp_avg_sq + i, moments.exp_avg_sq);
    });
  }

  void decode_maximum(const Strip& strip) {
    for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      store(strip.max_exp_avg_sq + i, BF16::read(stored(2, strip) + i, lanes));
    });
  }

  void encode(const Strip& strip) {
    encode(0, strip, strip.exp_avg, first_key);
    encode(1, strip, strip.exp_avg_sq, second_key);
    if (job.amsgrad) encode(2, strip, strip.max_exp_avg_sq, second_key);
  }
};

template <class State>
constexpr Format dense_format(int id) {
  constexpr TensorSpec moment{State::kDtype, Per::Element, 1};
  return {id, false, State::kStripSize, 2, 3, {moment, moment, moment}, update_strips<State>};
}

}  // namespace
}  // namespace leanadam
