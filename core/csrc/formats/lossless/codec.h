// The byte codec of the lossless formats, a chunk at a time. Mirrors formats/lossless/codec.py.
//
// Most of the work is turning each eight bytes into bit planes. In the usual chunk no group needs more than four, so
// its two halves go through that together, as the two halves of each byte.
#pragma once

#include "../../run/strip.h"
#include "page.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace leanadam {
namespace {

constexpr int kGroup = 16, kVectorBytes = sizeof(Bytes);

constexpr uint8_t kBits[] = {1, 2, 4, 8, 16, 32, 64, 128}, kLowBits[] = {0, 1, 3, 7, 15, 31, 63, 127, 255};

// A byte for each group of a chunk.
typedef uint8_t Sixteen __attribute__((vector_size(kGroup)));
typedef uint64_t TwoOctets __attribute__((vector_size(kGroup)));
typedef uint64_t Octets __attribute__((vector_size(kVectorBytes)));

// Makes bit `k` of byte `j` bit `j` of byte `k`, in every eight bytes.
template <class Vector>
INLINE Vector transpose_bits(Vector x) {
  Vector swapped = (x ^ (x >> 7)) & 0x00AA00AA00AA00AAu;
  x ^= swapped ^ (swapped << 7);
  swapped = (x ^ (x >> 14)) & 0x0000CCCC0000CCCCu;
  x ^= swapped ^ (swapped << 14);
  swapped = (x ^ (x >> 28)) & 0x00000000F0F0F0F0u;
  return x ^ swapped ^ (swapped << 28);
}

// Where the planes of a chunk's eight bytes number `octet` lie, if each eight have `kPlanes` of them.
template <int kPlanes>
constexpr int planes_of(int octet) {
  return kPlanes == 8 ? 8 * octet : octet % 16 * 8 + octet / 16 * 4;
}

// The top, the offsets' width, and three planes for each half of the groups' widths.
struct Header {
  static constexpr uint64_t kLowestPlanes = 0xFF0000FF0000;

  uint64_t word;

  static INLINE Header of(uint8_t top, int offset_width, Sixteen widths) {
    const TwoOctets planes = transpose_bits((TwoOctets)least(widths, Sixteen{} + 7));  // 7 stands for 8
    return {top | uint64_t(offset_width) << 8 | planes[0] << 16 | planes[1] << 40};
  }

  INLINE uint8_t top() const { return word; }
  INLINE int offset_width() const { return uint8_t(word >> 8); }
  INLINE uint64_t plane(int number) const { return word >> 8 * number & kLowestPlanes; }
  INLINE bool is_narrow() const { return !(plane(2) & (plane(1) | plane(0))); }
  INLINE Sixteen widths() const {
    const Sixteen fields = (Sixteen)transpose_bits(TwoOctets{word >> 16 & 0xFFFFFF, word >> 40});
    return fields - (Sixteen)(fields == 7);
  }
  INLINE int body_bytes() const {
    const auto count = [](uint64_t bits) INLINE_LAMBDA { return __builtin_popcountll(bits); };
    const int sevens = count(plane(0) & plane(1) & plane(2));
    return 2 * (offset_width() + count(plane(0)) + 2 * count(plane(1)) + 4 * count(plane(2)) + sevens);
  }
};

inline bool page_is_whole(const uint8_t* page, int64_t length, int64_t size) {
  int64_t claimed = header_bytes(size);
  if (length < claimed) return false;
  for (int64_t at = 0; at < header_bytes(size); at += kHeaderBytes) {
    const Header header = read_as<Header>(page + at);
    if (header.offset_width() > 8) return false;
    claimed += header.body_bytes();
  }
  return claimed == length;
}

// Reads the chunks of a page that is whole, in order.
class PageReader {
  static constexpr int kLongestRead = kChunk + kGroup + 8;  // planes are read eight bytes at a time, past their end

  const uint8_t *headers, *body, *end;

 public:
  PageReader() = default;
  PageReader(const uint8_t* page, int64_t length, int64_t size)
      : headers(page), body(page + header_bytes(size)), end(page + length) {}

  NOINLINE void read(uint8_t* symbols) {
    const Header header = read_as<Header>(headers);
    const uint8_t* source = body;
    uint8_t padded[kLongestRead];
    if (__builtin_expect(end - body < kLongestRead, 0) && end - body < header.body_bytes() + 8) {
      std::memset(padded, 0, sizeof padded);
      source = (const uint8_t*)std::memcpy(padded, body, end - body);
    }
    prefetch(headers, 0, All{}, 256);
    prefetch(body, 0, All{}, 1024), prefetch(body, 64, All{}, 1024);
    body += header.is_narrow() ? unpack<4>(header, source, symbols) : unpack<8>(header, source, symbols);
    headers += kHeaderBytes;
  }

 private:
  // Returns the number of bytes that the chunk took.
  template <int kPlanes>
  static INLINE int64_t unpack(Header header, const uint8_t* start, uint8_t* symbols) {
    const Sixteen all_widths = header.widths();
    Sixteen all_masks{};  // what was read past a group's planes ends up in bits that these clear
    for (uint8_t plane = 0; plane < kPlanes; ++plane) all_masks |= (Sixteen)(all_widths > plane) & kBits[plane];
    alignas(64) uint8_t planes[kChunk * kPlanes / 8], widths[kGroup], masks[kGroup], tops[kGroup];
    write_at(widths, all_widths), write_at(masks, all_masks);
    in_memory(widths), in_memory(masks);

    const uint8_t* source = start;
    UNROLL(16)
    for (int group = 0; group < kGroup; ++group) {
      const int64_t width = widths[group];
      std::memcpy(planes + planes_of<kPlanes>(2 * group), source, kPlanes);
      std::memcpy(planes + planes_of<kPlanes>(2 * group + 1), source + width, kPlanes);
      source += 2 * width;
    }
    const int width = header.offset_width();
    const TwoOctets offsets = transpose_bits(TwoOctets{read_as<uint64_t>(source), read_as<uint64_t>(source + width)});
    write_at(tops, header.top() - ((Sixteen)offsets & kLowBits[width]));
    in_memory(tops), in_memory(planes);

    const auto restore = [&](int i, Octets distances) INLINE_LAMBDA {
      write_at(symbols + i, spread(tops + i / kGroup) - ((Bytes)distances & spread(masks + i / kGroup)));
    };
    UNROLL(16)
    for (int i = 0; i < int(sizeof planes); i += kVectorBytes) {
      const Octets distances = transpose_bits(read_as<Octets>(planes + i));
      restore(i, distances);
      if (kPlanes == 4) restore(i + kChunk / 2, distances >> 4);
    }
    return source + 2 * width - start;
  }
};

// The bytes of each group of a chunk, combined.
template <int kCount = kGroup / kLanes>
INLINE Sixteen for_each_group(const uint8_t* symbols, auto combine) {
  const auto on_ints = [&](Ints a, Ints b) INLINE_LAMBDA { return (Ints)combine((Bytes)a, (Bytes)b); };
  Ints groups[kCount];
  UNROLL(4)
  for (int k = 0; k < kCount; ++k) {
    const auto part = [&](int n) INLINE_LAMBDA { return read_as<Ints>(symbols + (4 * k + n) * kVectorBytes); };
    Ints x = fold_pairs(fold_pairs(part(0), part(1), on_ints), fold_pairs(part(2), part(3), on_ints), on_ints);
    x = on_ints(x, shift_left(x, 16));
    groups[k] = shift_right(on_ints(x, shift_left(x, 8)), 24);
  }
  const Bytes bytes = pack(groups[0], groups[1 % kCount], groups[2 % kCount], groups[3 % kCount]);
  return read_as<Sixteen>(&bytes);
}

INLINE uint8_t greatest_byte(Sixteen x) {
  x = greatest(x, (Sixteen)TwoOctets{((TwoOctets)x)[1], 0});
  for (int bits = 32; bits >= 8; bits /= 2) x = greatest(x, (Sixteen)((TwoOctets)x >> bits));
  return x[0];
}

// Writes chunks in order, into `room_for` the page's size.
class PageWriter {
  uint8_t *page, *headers, *body;

 public:
  PageWriter() = default;
  PageWriter(uint8_t* page, int64_t size) : page(page), headers(page), body(page + header_bytes(size)) {}

  const uint8_t* start() const { return page; }
  int64_t length() const { return body - page; }

  NOINLINE void write(const uint8_t* symbols) {
    const Sixteen tops = for_each_group(symbols, [](Bytes a, Bytes b) INLINE_LAMBDA { return greatest(a, b); });
    const Sixteen spans = tops - for_each_group(symbols, [](Bytes a, Bytes b) INLINE_LAMBDA { return least(a, b); });
    const uint8_t top = greatest_byte(tops);
    const TwoOctets high_halves = (TwoOctets)(spans & 0xF0);
    if (!(high_halves[0] | high_halves[1])) return pack_chunk<4>(symbols, top, tops, spans);

    // A chunk never takes more than its bytes: eight planes hold the distance from anything.
    const bool is_plain = header_for<8>(top, tops, spans).body_bytes() > kChunk;
    pack_chunk<8>(symbols, top, is_plain ? Sixteen{} + top : tops, is_plain ? ~Sixteen{} : spans);
  }

 private:
  template <int kPlanes>
  static INLINE Sixteen widths_for(Sixteen spans) {
    Sixteen widths{};
    for (int plane = 0; plane < kPlanes; ++plane) widths -= (Sixteen)(spans > kLowBits[least(plane, 6)]);
    return widths;
  }

  template <int kPlanes>
  static INLINE Header header_for(uint8_t top, Sixteen tops, Sixteen spans) {
    const int offset_width = 31 - __builtin_clz(2 * greatest_byte(top - tops) + 1);
    return Header::of(top, offset_width, widths_for<kPlanes>(spans));
  }

  template <int kPlanes>
  INLINE void pack_chunk(const uint8_t* symbols, uint8_t top, Sixteen all_tops, Sixteen spans) {
    alignas(64) uint8_t planes[kChunk * kPlanes / 8], widths[kGroup], tops[kGroup];
    write_at(widths, widths_for<kPlanes>(spans)), write_at(tops, all_tops);
    in_memory(widths), in_memory(tops);
    const auto distances = [&](int i) INLINE_LAMBDA {
      return (Octets)(spread(tops + i / kGroup) - read_as<Bytes>(symbols + i));
    };
    UNROLL(16)
    for (int i = 0; i < int(sizeof planes); i += kVectorBytes) {
      write_at(planes + i, transpose_bits(kPlanes == 4 ? distances(i) | distances(i + kChunk / 2) << 4 : distances(i)));
    }
    in_memory(planes);

    const Header header = header_for<kPlanes>(top, all_tops, spans);
    const TwoOctets offsets = transpose_bits((TwoOctets)(top - all_tops));
    uint8_t* target = body;
    UNROLL(16)
    for (int group = 0; group < kGroup; ++group) {
      const int64_t width = widths[group];
      std::memcpy(target, planes + planes_of<kPlanes>(2 * group), kPlanes);
      std::memcpy(target + width, planes + planes_of<kPlanes>(2 * group + 1), kPlanes);
      target += 2 * width;
    }
    write_at(target, offsets[0]), write_at(target + header.offset_width(), offsets[1]);
    write_at(headers, header);
    headers += kHeaderBytes, body = target + 2 * header.offset_width();
  }
};

}  // namespace
}  // namespace leanadam
