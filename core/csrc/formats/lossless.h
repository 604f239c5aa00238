// Mirrors formats/lossless.py. A job is one page, whose strips come in order.
#pragma once

#include "../rule.h"
#include "pages.h"

namespace leanadam {
namespace {

INLINE Ints select_bits(int32_t mask, Ints ones, Ints zeros) { return (ones & mask) | (zeros & ~mask); }

template <bool kKeepsLowHalf>
class LosslessState {
  static constexpr int kParts = 2 + kKeepsLowHalf, kStripSize = 2 * kChunk;
  enum Moment { kExpAvg, kExpAvgSq, kMaxExpAvgSq };

  // One moment's bytes below the top one, from a strip's start.
  template <Moment kMoment>
  struct Rest {
    uint8_t* middle;
    uint16_t* low;

    INLINE Rest(const Job& job, const Strip& strip)
        : middle((uint8_t*)job.state[kMoment * kParts + 1] + strip.start),
          low(kKeepsLowHalf ? (uint16_t*)job.state[kMoment * kParts + 2] + strip.start : nullptr) {}

    INLINE Floats join(Ints high, int64_t i, auto lanes) const {
      prefetch(middle + i, lanes);
      const Ints second = load(middle + i, lanes);
      Ints bits = kMoment == kExpAvg ? select_bits(kInfinity, high << 23, (Ints)((Words)second * 0x01010000))
                                     : shift_left(high, 24) | second << 16;
      if constexpr (kKeepsLowHalf) prefetch(low + i, lanes), bits |= load(low + i, lanes);
      return from_bits(bits);
    }

    // Stores the lower bytes and returns the top one, in the low bits.
    INLINE Ints split(Floats values, Noise& noise, int64_t i, auto lanes) const {
      const Ints bits = kKeepsLowHalf ? to_bits(values) : round_to_bf16(values, noise.next(16, lanes));
      if constexpr (kKeepsLowHalf) store(low + i, low_bits<uint16_t>(bits), lanes);
      const Ints second = kMoment == kExpAvg ? select_bits(0x80, bits >> 24, bits >> 16) : bits >> 16;
      store(middle + i, low_bits<uint8_t>(second), lanes);
      return kMoment == kExpAvg ? bits >> 23 : shift_right(bits, 24);
    }
  };

  const Job& job;
  const uint64_t first_key, second_key;
  PageReader readers[3];
  PageWriter writers[3];
  alignas(64) uint8_t symbols[3][kStripSize];

 public:
  static constexpr Format format(int id) {
    Format format{id, false, kStripSize, 2 * kParts, 3 * kParts, {}, update_strips<LosslessState>, page_is_whole};
    constexpr TensorSpec parts[] = {
        {Dtype::U8, Per::Page, 1}, {Dtype::U8, Per::Element, 1}, {Dtype::U8, Per::Element, 2}};
    for (int i = 0; i < 3 * kParts; ++i) format.tensors[i] = parts[i % kParts];
    return format;
  }

  explicit LosslessState(const Job& job)
      : job(job),
        first_key(noise_key(job, job.step + 1, kForExpAvg)),
        second_key(noise_key(job, job.step + 1, kForExpAvgSq)) {
    for (int moment = 0; moment < 2 + job.amsgrad; ++moment) {
      const Page& page = job.pages[moment];
      readers[moment] = PageReader((const uint8_t*)job.state[moment * kParts], page.length, job.size);
      writers[moment] = PageWriter(page.rewritten, job.size);
    }
  }

  void advance(const Strip& strip, const auto averages) {
    unpack(kExpAvg, strip), unpack(kExpAvgSq, strip);
    const Rest<kExpAvg> first(job, strip);
    const Rest<kExpAvgSq> second(job, strip);
    float *exp_avg = strip.exp_avg, *exp_avg_sq = strip.exp_avg_sq;
    for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      const Ints high = load(symbols[kExpAvgSq] + i);
      const Moments old{first.join(load(symbols[kExpAvg] + i) + high, i, lanes), second.join(high, i, lanes)};
      const Moments moments = averages(i, old, lanes);
      store(exp_avg + i, moments.exp_avg);
      store(exp_avg_sq + i, moments.exp_avg_sq);
    });
  }

  void decode_maximum(const Strip& strip) {
    unpack(kMaxExpAvgSq, strip);
    const Rest<kMaxExpAvgSq> rest(job, strip);
    for_each_vector(strip.size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      store(strip.max_exp_avg_sq + i,
            rest.join(load(symbols[kMaxExpAvgSq] + i) + load(symbols[kExpAvgSq] + i), i, lanes));
    });
  }

  void encode(const Strip& strip) {
    pack<kExpAvgSq>(strip, strip.exp_avg_sq, second_key);
    pack<kExpAvg>(strip, strip.exp_avg, first_key);
    if (job.amsgrad) pack<kMaxExpAvgSq>(strip, strip.max_exp_avg_sq, second_key);
  }

 private:
  void unpack(Moment moment, const Strip& strip) {
    for (int i = 0; i < strip.size; i += kChunk) readers[moment].read(symbols[moment] + i);
  }

  template <Moment kMoment>
  void pack(const Strip& strip, const float* values, uint64_t key) {
    const Rest<kMoment> rest(job, strip);
    uint8_t* own = symbols[kMoment];
    const int size = strip.size;
    Noise noise(key, strip.first);
    store_each(strip.by_fours, own, 0, size, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      const Ints high = rest.split(load(values + i), noise, i, lanes);
      return kMoment == kExpAvgSq ? high : (high - load(symbols[kExpAvgSq] + i)) & 0xFF;
    });
    std::memset(own + size, own[size - 1], -size & (kChunk - 1));
    for (int i = 0; i < size; i += kChunk) writers[kMoment].write(own + i);
    job.pages[kMoment].new_length = writers[kMoment].length();
  }
};

}  // namespace
}  // namespace leanadam
