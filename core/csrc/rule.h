// The update. Mirrors `update` in rules.py, operation for operation.
//
// It has two halves, so that code grows with formats plus weight modes, and not with their product: a format runs
// `Averages` inside its decoding loop, and a weight mode runs `move_weights`.
#pragma once

#include "floats.h"
#include "noise.h"
#include "strip.h"

namespace leanadam {
namespace {

struct Moments {
  Floats exp_avg, exp_avg_sq;
};

template <class Grad>
struct Averages {
  const typename Grad::Element* grads;
  float* roots;
  float beta1, first_gain, beta2, second_gain;

  INLINE Averages(const void* grads, const Strip& strip, const Coefficients& c)
      : grads((const typename Grad::Element*)grads),
        roots(strip.roots),
        beta1(c.beta1),
        first_gain(c.first_gain),
        beta2(c.beta2),
        second_gain(c.second_gain) {}

  INLINE Moments operator()(int64_t i, Moments old, auto lanes) const {
    prefetch(grads + i, lanes);
    const Floats grad = Grad::read(grads + i, lanes), scaled = grad * second_gain;
    const Moments moments{old.exp_avg * beta1 + grad * first_gain, old.exp_avg_sq * beta2 + scaled * scaled};
    store(roots + i, sqrt(moments.exp_avg_sq));
    return moments;
  }
};

template <class Mode>
void move_weights(const Job& job, const Strip& strip) {
  const Mode mode(job, strip.start);
  const float *exp_avg = strip.exp_avg, *roots = strip.roots;
  const Coefficients c = job.coefficients;
  Noise noise(strip.weight_key, strip.first);
  for_each_vector(strip.by_fours, 0, strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const Floats change = load(exp_avg + i, lanes) / (load(roots + i) + c.eps) * c.step_size;
    mode.write(i, mode.read(i, lanes) * c.decay - change, noise, lanes);
  });
}

template <class Mode>
void read_weights(const Job& job, const Strip& strip, float* values) {
  const Mode mode(job, strip.start);
  for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA { store(values + i, mode.read(i, lanes)); });
}

template <class Mode>
constexpr WeightMode weight_mode(int id) {
  return {id, Mode::kDtype, Mode::kExtra, read_weights<Mode>, move_weights<Mode>};
}

template <class Grad>
void add_l2(const Job& job, const Strip& strip, const typename Grad::Element* grads, float* sums) {
  job.mode->read(job, strip, sums);
  const Coefficients c = job.coefficients;
  for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    store(sums + i, Grad::read(grads + i, lanes) * c.grad_scale + load(sums + i) * c.l2);
  });
}

inline void raise_maximum(const Strip& strip) {
  for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    const Floats before = load(strip.max_exp_avg_sq + i, lanes), squares = load(strip.exp_avg_sq + i, lanes);
    const Floats largest = before >= squares ? before : squares;
    store(strip.max_exp_avg_sq + i, largest, lanes);
    store(strip.roots + i, sqrt(largest));
  });
}

template <class Grad, class State>
void advance_moments(State& state, const Job& job, Strip& strip, Scratch& scratch) {
  const auto* grads = (const typename Grad::Element*)job.grad + strip.start;
  if (job.coefficients.l2 == 0) return state.advance(strip, Averages<Grad>(grads, strip, job.coefficients));
  add_l2<Grad>(job, strip, grads, scratch.grad);
  state.advance(strip, Averages<F32>(scratch.grad, strip, job.coefficients));
}

// One task's share of a step. A `State` is a format's code:
//   advance(strip, averages)  decodes the moments, updates them and leaves them in the strip
//   decode_maximum(strip)     does the first of those for AMSGrad's third moment
//   encode(strip)             stores them all
template <class State>
void update_strips(const Job& job, int64_t first, int64_t stop) {
  Scratch scratch;
  State state(job);
  const uint64_t weight_key = noise_key(job, job.step + 1, kForWeight);
  const int blocks_per_strip = job.strip_size / job.block_size;

  int64_t row = first / job.strips_per_row, in_row = first % job.strips_per_row;
  for (int64_t index = first; index < stop; ++index) {
    const int64_t column = in_row * job.strip_size, start = row * job.columns + column;
    const uint64_t in_stream = job.first + start + row * job.row_gap;
    Strip strip{.start = start,
                .first_block = row * job.blocks_per_row + in_row * blocks_per_strip,
                .size = int(least<int64_t>(job.strip_size, job.columns - column)),
                .first = in_stream,
                .by_fours = in_stream % kFour == 0 && (job.block_size == 1 || job.block_size % kFour == 0),
                .weight_key = weight_key,
                .exp_avg = scratch.exp_avg,
                .exp_avg_sq = scratch.exp_avg_sq,
                .max_exp_avg_sq = scratch.max_exp_avg_sq,
                .roots = scratch.roots};
    if (job.grad_dtype == Dtype::F32) advance_moments<F32>(state, job, strip, scratch);
    if (job.grad_dtype == Dtype::BF16) advance_moments<BF16>(state, job, strip, scratch);
    if (job.grad_dtype == Dtype::F16) advance_moments<F16>(state, job, strip, scratch);
    if (job.amsgrad) {
      state.decode_maximum(strip);
      raise_maximum(strip);
    }
    if (job.moves_weights) job.mode->move(job, strip);
    state.encode(strip);
    if (++in_row == job.strips_per_row) in_row = 0, ++row;
  }
}

}  // namespace
}  // namespace leanadam
