// Mirrors formats/lossless/__init__.py.
#pragma once

#include <cstdlib>

#include "../dense.h"
#include "codec.h"

namespace leanadam {
namespace {

constexpr int kLosslessStrip = 2 * kChunk;

// Takes one moment's strips, which come in order and start with a page's first, from its old pages to its new ones.
class PageTurner {
  Page *const pages, *page = nullptr;
  const int64_t page_size;
  int64_t left = 0;  // elements of `page`
  uint8_t* const scratch;
  PageReader reader;
  PageWriter writer;

 public:
  PageTurner(Page* pages, int64_t page_size)
      : pages(pages), page_size(page_size), scratch((uint8_t*)std::malloc(room_for(pages->size))) {}
  PageTurner(const PageTurner&) = delete;
  ~PageTurner() { std::free(scratch); }

  INLINE void read(const Strip& strip, uint8_t* symbols) {
    if (left == 0) {
      page = pages + strip.start / page_size, left = page->size;
      reader = PageReader(page->bytes, page->length, page->size);
      writer = PageWriter(scratch ? scratch : page->spare, page->size);
    }
    for (int i = 0; i < strip.size; i += kChunk) reader.read(symbols + i);
  }

  INLINE void write(const Strip& strip, const uint8_t* symbols) {
    for (int i = 0; i < strip.size; i += kChunk) writer.write(symbols + i);
    if ((left -= strip.size) > 0) return;
    page->new_length = writer.length();
    uint8_t* exact = (uint8_t*)std::malloc(page->new_length);
    page->new_bytes = (uint8_t*)std::memmove(exact ? exact : page->spare, writer.start(), page->new_length);
  }
};

// One moment's tensors: its page, its middle bytes and perhaps its low halves. Each value's upper half is put together
// in `upper`, by loops over bytes that the compiler vectorises. The symbols are relative to those of `base`.
template <bool kKeepsLowHalf, bool kIsSigned>
struct PagedMoment {
  PageTurner pages;
  uint8_t* const middles;
  uint16_t* const lows;
  Noise noise;
  alignas(64) uint8_t symbols[kLosslessStrip];
  alignas(64) uint16_t upper[kLosslessStrip];
  alignas(64) float values[kLosslessStrip];

  PagedMoment(const Job& job, void* const* tensors)
      : pages((Page*)tensors[0], int64_t(job.blocks_together) * job.block_size),
        middles((uint8_t*)tensors[1]),
        lows(kKeepsLowHalf ? (uint16_t*)tensors[2] : nullptr),
        noise{noise_key(job, job.step + 1, kIsSigned ? kForExpAvg : kForExpAvgSq)} {}

  NOINLINE void open(const Strip& strip, const uint8_t* __restrict base) {
    const uint8_t* __restrict middle = middles + strip.start;
    pages.read(strip, symbols);
    for (int i = 0, size = strip.size; i < size; ++i) {
      const uint16_t high = uint8_t(symbols[i] + base[i]), low = middle[i];
      upper[i] = kIsSigned ? high << 7 | (uint16_t(low * 0x101) & 0x807F) : high << 8 | low;
    }
  }

  INLINE auto source(const Strip& strip) const {
    return [this, middle = middles + strip.start, low = kKeepsLowHalf ? lows + strip.start : nullptr](
               int64_t i, auto lanes) INLINE_LAMBDA {
      prefetch(middle, i, lanes);
      if constexpr (kKeepsLowHalf) prefetch(low, i, lanes);
      const Ints bits = load_high(upper + i, lanes);
      return from_bits(kKeepsLowHalf ? bits | load(low + i, lanes) : bits);
    };
  }

  NOINLINE void encode(const Strip& strip, const uint8_t* __restrict base) {
    const int size = strip.size;
    if constexpr (kKeepsLowHalf) {
      with_range(strip, [&](auto range) INLINE_LAMBDA {
        Packer low_halves(lows + strip.start), high_halves(upper);
        for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
          const Ints bits = to_bits(load(values + i));
          low_halves.put(i, bits & 0xFFFF, lanes), high_halves.put(i, shift_right(bits, 16), lanes);
        });
      });
    } else {
      write_bf16(strip, values, noise, upper);
    }
    uint8_t* __restrict middle = middles + strip.start;
    for (int i = 0; i < size; ++i) {
      const uint16_t half = upper[i];
      middle[i] = kIsSigned ? (half >> 8 & 0x80) | (half & 0x7F) : half;
      symbols[i] = uint8_t(half >> (kIsSigned ? 7 : 8)) - base[i];
    }
    std::memset(symbols + size, symbols[size - 1], -size & (kChunk - 1));
    pages.write(strip, symbols);
  }
};

template <int kMoments, int kParts>
constexpr auto paged_tensors() {
  constexpr TensorSpec parts[] = {
      {Dtype::U8, Per::Page, 1}, {Dtype::U8, Per::Element, 1}, {Dtype::U8, Per::Element, 2}};
  std::array<TensorSpec, kMoments * kParts> specs{};
  for (int i = 0; i < kMoments * kParts; ++i) specs[i] = parts[i % kParts];
  return specs;
}

template <bool kKeepsLowHalf>
struct LosslessPair {
  using Kind = AdamPair;
  static constexpr auto kTensors = paged_tensors<2, 2 + kKeepsLowHalf>();
  static constexpr int kStripSize = kLosslessStrip;
  alignas(64) static constexpr uint8_t kNoBase[kLosslessStrip] = {};

  PagedMoment<kKeepsLowHalf, true> first;
  PagedMoment<kKeepsLowHalf, false> second;

  LosslessPair(const Job& job, void* const* tensors) : first(job, tensors), second(job, tensors + 2 + kKeepsLowHalf) {}

  void open(const Strip& strip) { second.open(strip, kNoBase), first.open(strip, second.symbols); }

  NOINLINE void update(const Strip& strip, const auto rule) {
    const auto exp_avg = first.source(strip);
    const auto exp_avg_sq = second.source(strip);
    const Upcoming weights = strip.weights;
    with_range(strip, [&](auto range) INLINE_LAMBDA {
      for_each_vector(range, [&](int64_t i, auto lanes) INLINE_LAMBDA {
        prefetch(weights, i, lanes);
        const AdamPair moments = rule(i, {exp_avg(i, lanes), exp_avg_sq(i, lanes)}, lanes);
        store(first.values + i, moments.exp_avg), store(second.values + i, moments.exp_avg_sq);
      });
    });
  }

  void encode(const Strip& strip) { second.encode(strip, kNoBase), first.encode(strip, second.symbols); }
};

template <bool kKeepsLowHalf>
struct LosslessPositive {
  using Kind = Positive;
  static constexpr auto kTensors = paged_tensors<1, 2 + kKeepsLowHalf>();

  const uint8_t* base;
  PagedMoment<kKeepsLowHalf, false> moment;

  LosslessPositive(const Job& job, void* const* tensors, const LosslessPair<kKeepsLowHalf>& pair)
      : base(pair.second.symbols), moment(job, tensors) {}

  float* decode(const Strip& strip) {
    moment.open(strip, base);
    const auto source = moment.source(strip);
    for_each_vector(Vectors{0, strip.size},
                    [&](int64_t i, auto lanes) INLINE_LAMBDA { store(moment.values + i, source(i, lanes)); });
    return moment.values;
  }
  void encode(const Strip& strip) { moment.encode(strip, base); }
};

}  // namespace
}  // namespace leanadam
