// Takes a job's strips through decode, rule, weights and encode.
//
// Only the decoding loop is compiled for each pair of a rule and a format that codes its buffers: the rule's root and
// division then run beside the decoding's other arithmetic. Encoding, the weight modes and the reading of gradients are
// compiled once, and meet the rule through fp32 scratch.
#pragma once

#include <array>

#include "../formats/kinds.h"
#include "../simd/floats.h"
#include "transform.h"

namespace leanadam {
namespace {

// Cuts a range of a job's blocks into strips.
class Strips {
  const Job& job;
  int64_t left, row, column;

 public:
  Strip strip{};

  Strips(const Job& job, int64_t first, int64_t stop)
      : job(job),
        left(stop - first),
        row(first / job.blocks_per_row),
        column(first % job.blocks_per_row * job.block_size) {
    strip.first_block = first;
    strip.weights.element_bytes = bytes_of(job.mode->dtype);
  }

  INLINE bool next(int limit) {
    if (left == 0) return false;
    const bool joins_rows = job.columns % kLanes == 0 && job.row_gap == 0;
    strip.first_block += strip.blocks;
    strip.start = row * job.columns + column, strip.row = row, strip.column = column;
    strip.first = job.first + strip.start + row * job.row_gap;
    strip.weights.address =
        uintptr_t(job.weights) + (strip.start + greatest(limit, kBytesAhead / 4)) * strip.weights.element_bytes;
    int blocks = 0, size = 0, all_bounds = strip.first % kFour;
    do {
      const int length = int(least<int64_t>(job.block_size, job.columns - column));
      all_bounds |= strip.bounds[++blocks] = size += length;
      if ((column += length) == job.columns) column = 0, ++row;
    } while (--left > 0 && size + job.block_size <= limit && (column > 0 || joins_rows));
    strip.blocks = blocks, strip.size = size, strip.by_fours = all_bounds % kFour == 0;
    return true;
  }
};

// A strip's gradient. The two usual dtypes are read in place, behind a branch that always goes the same way.
struct Gradient {
  const void* values;
  bool is_bf16;

  static INLINE Gradient of(const Job& job, const Strip& strip, float* scratch) {
    const void* values = (const char*)job.grad + strip.start * bytes_of(job.grad_dtype);
    if (job.grad_dtype != Dtype::F16) return {values, job.grad_dtype == Dtype::BF16};
    return {widen_fp16((const uint16_t*)values, strip.size, scratch), false};
  }

  INLINE Floats read(int64_t i, auto lanes) const { return is_bf16 ? read<BF16>(i, lanes) : read<F32>(i, lanes); }

 private:
  template <class Type>
  INLINE Floats read(int64_t i, auto lanes) const {
    const auto* elements = (const typename Type::Element*)values;
    prefetch(elements, i, lanes);
    return Type::read(elements + i, lanes);
  }

  static NOINLINE const float* widen_fp16(const uint16_t* values, int count, float* scratch) {
    for_each_vector(Vectors{0, count}, [=](int64_t i, auto lanes) INLINE_LAMBDA {
      prefetch(values, i, lanes);
      store(scratch + i, F16::read(values + i, lanes));
    });
    return scratch;
  }
};

// For a rule whose gradient may take in the weights, as under L2 decay.
template <class Rule>
NOINLINE Gradient add_penalty(const Rule rule, const Job& job, const Strip& strip, Gradient grads, float* sums) {
  Scratch weights;
  job.mode->read(job, strip, weights);
  for_each_vector(Vectors{0, strip.size}, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    store(sums + i, rule.with_penalty(grads.read(i, lanes), load(weights + i)));
  });
  return {sums, false};
}

// In place of a second buffer's codec.
struct NoCodec {
  NoCodec(const Job&, void* const*, const auto&) {}
  float* decode(const Strip&) { return nullptr; }
  void encode(const Strip&) {}
};

template <class Rule, class First, class Second = NoCodec>
void step_blocks(const Job& job, int64_t first_block, int64_t stop) {
  const Rule rule = read_as<Rule>(job.scalars.of_rule);
  First first(job, job.state);
  Second second(job, job.state + std::size(First::kTensors), first);
  Noise weight_noise{noise_key(job, job.step + 1, kForWeight)};
  Scratch scratch;  // the gradient, unless that is read in place, and then the direction

  Strips strips(job, first_block, stop);
  for (const Strip& strip = strips.strip; strips.next(First::kStripSize);) {
    Gradient grads = Gradient::of(job, strip, scratch);
    if constexpr (requires { rule.has_penalty(); }) {
      if (rule.has_penalty()) grads = add_penalty(rule, job, strip, grads, scratch);
    }
    first.open(strip);
    float *const directions = scratch, *const others = second.decode(strip);

    first.update(strip, [=](int64_t i, typename First::Kind buffer, auto lanes) INLINE_LAMBDA {
      const Floats grad = grads.read(i, lanes);
      if constexpr (std::is_same_v<Second, NoCodec>) {
        store(directions + i, rule.update(grad, buffer));
      } else {
        typename Second::Kind other{load(others + i, lanes)};
        store(directions + i, rule.update(grad, buffer, other));
        store(others + i, other.value, lanes);
      }
      return buffer;
    });

    if (job.direction) take_transformed(job, strip, directions);
    if (job.scalars.moves_weights != 0) job.mode->move(job, strip, directions, weight_noise);
    if constexpr (!requires { Rule::kOnlyProposes; }) first.encode(strip), second.encode(strip);
  }
}

}  // namespace
}  // namespace leanadam
