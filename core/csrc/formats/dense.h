// Codecs for any kind of buffer, with a plain float tensor for each of its parts. Mirrors formats/dense.py.
#pragma once

#include <array>

#include "../simd/floats.h"
#include "kinds.h"

namespace leanadam {
namespace {

template <class Kind>
struct Parts {
  static constexpr int kCount = sizeof(Kind) / sizeof(Floats);
  Floats values[kCount];
};

template <class Kind>
constexpr auto dense_tensors(Dtype dtype) {
  std::array<TensorSpec, Parts<Kind>::kCount> specs{};
  for (TensorSpec& spec : specs) spec = {dtype, Per::Element, 1};
  return specs;
}

// Runs the rule on the parts in `tensors`, and leaves the new ones at `results`.
template <class Type, class Kind>
INLINE void update_parts(const Strip& strip, void* const* tensors, float* const* results, const auto rule) {
  constexpr int kCount = Parts<Kind>::kCount;
  const typename Type::Element* stored[kCount];
  float* kept[kCount];
  for (int k = 0; k < kCount; ++k) stored[k] = (typename Type::Element*)tensors[k] + strip.start, kept[k] = results[k];
  const Upcoming weights = strip.weights;
  with_range(strip, [&](auto range) INLINE_LAMBDA {
    for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      prefetch(weights, i, lanes);
      Parts<Kind> parts;
      for (int k = 0; k < kCount; ++k)
        prefetch(stored[k], i, lanes), parts.values[k] = Type::read(stored[k] + i, lanes);
      const Kind buffer = rule(i, read_as<Kind>(&parts), lanes);
      for (int k = 0; k < kCount; ++k) store(kept[k] + i, read_as<Parts<Kind>>(&buffer).values[k], lanes);
    });
  });
}

// The rule works on the stored values themselves.
template <class BufferKind>
struct Fp32 {
  using Kind = BufferKind;
  static constexpr auto kTensors = dense_tensors<Kind>(Dtype::F32);
  static constexpr int kStripSize = 256;  // short strips keep all the streams of memory moving at once

  void* const* tensors;

  Fp32(const Job&, void* const* tensors, const auto&...) : tensors(tensors) {}

  void open(const Strip&) {}
  INLINE void update(const Strip& strip, const auto rule) {
    float* results[Parts<Kind>::kCount];
    for (int k = 0; k < Parts<Kind>::kCount; ++k) results[k] = (float*)tensors[k] + strip.start;
    update_parts<F32, Kind>(strip, tensors, results, rule);
  }
  float* decode(const Strip& strip) { return (float*)tensors[0] + strip.start; }
  void encode(const Strip&) {}
};

NOINLINE void write_bf16(const Strip& strip, const float* values, Noise& noise, uint16_t* target) {
  move_to(noise, strip);
  with_range(strip, [&](auto range) INLINE_LAMBDA {
    for_each_vector(range, noise, [=](int64_t i, auto lanes, Ints words) INLINE_LAMBDA {
      BF16::write_stochastic(target + i, load(values + i, lanes), low_bits(words, 16), lanes);
    });
  });
}

template <class BufferKind>
struct Bf16 {
  using Kind = BufferKind;
  static constexpr auto kTensors = dense_tensors<Kind>(Dtype::BF16);
  static constexpr int kStripSize = 512, kCount = Parts<Kind>::kCount;

  void* const* tensors;
  Noise noises[kCount]{};
  float* results[kCount];
  Scratch scratch[kCount];

  Bf16(const Job& job, void* const* tensors, const auto&...) : tensors(tensors) {
    for (int k = 0; k < kCount; ++k)
      noises[k].key = noise_key(job, job.step + 1, Kind::kUses[k]), results[k] = scratch[k];
  }

  void open(const Strip&) {}
  INLINE void update(const Strip& strip, const auto rule) { update_parts<BF16, Kind>(strip, tensors, results, rule); }
  float* decode(const Strip& strip) {
    update(strip, [](int64_t, Kind buffer, auto) INLINE_LAMBDA { return buffer; });
    return results[0];
  }
  void encode(const Strip& strip) {
    for (int k = 0; k < kCount; ++k) write_bf16(strip, results[k], noises[k], (uint16_t*)tensors[k] + strip.start);
  }
};

}  // namespace
}  // namespace leanadam
