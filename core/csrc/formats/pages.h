// The byte codec of the lossless formats, a chunk at a time. Mirrors formats/pages.py.
#pragma once

#include "../job.h"
#include "../lanes.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace leanadam {
namespace {

constexpr int kGroup = 16, kVectorBytes = 4 * kLanes;

typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
typedef uint64_t Octets __attribute__((vector_size(kVectorBytes)));  // eight bytes to a lane

template <class T>
INLINE T read_as(const uint8_t* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}
INLINE void write_at(uint8_t* p, auto value) { std::memcpy(p, &value, sizeof value); }

template <class Octet>
INLINE Octet transpose_bits(Octet x) {
  Octet swapped = (x ^ (x >> 7)) & 0x00AA00AA00AA00AAu;
  x ^= swapped ^ (swapped << 7);
  swapped = (x ^ (x >> 14)) & 0x0000CCCC0000CCCCu;
  x ^= swapped ^ (swapped << 14);
  swapped = (x ^ (x >> 28)) & 0x00000000F0F0F0F0u;
  return x ^ swapped ^ (swapped << 28);
}

// Gives every byte the greatest of its group.
INLINE Bytes group_tops(Bytes x) {
  const auto rotated = [&](int bits) INLINE_LAMBDA { return (Bytes)(((Octets)x << bits) | ((Octets)x >> (64 - bits))); };
  x = greatest(x, rotated(8));
  x = greatest(x, rotated(16));
  x = greatest(x, rotated(32));
  Octets other_half{};
  for (int i = 0; i < kLanes / 2; ++i) other_half[i] = ((Octets)x)[i ^ 1];
  return greatest(x, (Bytes)other_half);
}

// One value for each group of a chunk.
typedef uint8_t PerGroup __attribute__((vector_size(kGroup)));
typedef uint64_t TwoOctets __attribute__((vector_size(kGroup)));

INLINE int bit_length(unsigned value) { return 31 - __builtin_clz(2 * value + 1); }
INLINE int sum_of(PerGroup x) { return (((TwoOctets)x)[0] + ((TwoOctets)x)[1]) * 0x0101010101010101u >> 56; }  // under 256
INLINE uint8_t top_of(PerGroup x) {
  uint8_t top = 0;
  for (int i = 0; i < kGroup; ++i) top = greatest<uint8_t>(top, x[i]);
  return top;
}

struct Header {
  uint8_t top, offset_width;
  PerGroup widths;

  static INLINE Header read(const uint8_t* p) {
    const uint64_t word = read_as<uint64_t>(p);
    const PerGroup widths = (PerGroup)transpose_bits(TwoOctets{word >> 16 & 0xFFFFFF, word >> 40});
    return {p[0], p[1], widths == 7 ? widths + 1 : widths};
  }
  INLINE void write(uint8_t* p) const {
    const TwoOctets planes = transpose_bits((TwoOctets)(widths == 8 ? widths - 1 : widths));
    write_at(p, uint64_t(top) | uint64_t(offset_width) << 8 | planes[0] << 16 | planes[1] << 40);
  }
  INLINE int body_bytes() const { return 2 * (offset_width + sum_of(widths)); }
};

INLINE int64_t header_bytes(int64_t size) { return (size + kChunk - 1) / kChunk * kHeaderBytes; }

inline bool page_is_whole(const uint8_t* page, int64_t length, int64_t size) {
  int64_t claimed = header_bytes(size);
  if (length < claimed) return false;
  for (int64_t at = 0; at < header_bytes(size); at += kHeaderBytes) {
    const Header header = Header::read(page + at);
    if (header.offset_width > 8) return false;
    claimed += header.body_bytes();
  }
  return claimed == length;
}

// Reads the chunks of a page that is whole, in order.
class PageReader {
  const uint8_t *headers, *body, *end;

 public:
  PageReader() = default;
  PageReader(const uint8_t* page, int64_t length, int64_t size)
      : headers(page), body(page + header_bytes(size)), end(page + length) {}

  void read(uint8_t* symbols) {
    const Header header = Header::read(headers);
    const uint8_t* source = body;
    headers += kHeaderBytes, body += header.body_bytes();
    uint8_t padded[kChunk + kGroup + 8];  // planes are read eight bytes at a time, which must not pass the page's end
    if (end - body < 8) {
      std::memset(padded, 0, sizeof padded);
      source = (const uint8_t*)std::memcpy(padded, source, body - source);
    }
    const auto next_planes = [&](int width) INLINE_LAMBDA {
      const TwoOctets planes{read_as<uint64_t>(source), read_as<uint64_t>(source + width)};
      source += 2 * width;
      return planes & (((uint64_t(1) << 4 * width) << 4 * width) - 1);
    };

    const PerGroup tops = header.top - (PerGroup)transpose_bits(next_planes(header.offset_width));
    alignas(kVectorBytes) uint8_t planes[kChunk], spread_tops[kChunk];
    for (int group = 0; group < kGroup; ++group) {
      write_at(planes + group * kGroup, next_planes(header.widths[group]));
      write_at(spread_tops + group * kGroup, PerGroup{} + tops[group]);
    }
    for (int i = 0; i < kChunk; i += kVectorBytes) {
      write_at(symbols + i, read_as<Bytes>(spread_tops + i) - (Bytes)transpose_bits(read_as<Octets>(planes + i)));
    }
  }
};

// Writes chunks in order, into room for the longest page and eight bytes more.
class PageWriter {
  uint8_t *page, *headers, *body;

 public:
  PageWriter() = default;
  PageWriter(uint8_t* page, int64_t size) : page(page), headers(page), body(page + header_bytes(size)) {}

  int64_t length() const { return body - page; }

  void write(const uint8_t* symbols) {
    alignas(kVectorBytes) uint8_t planes[kChunk], spread_tops[kChunk], spread_ranges[kChunk];
    for (int i = 0; i < kChunk; i += kVectorBytes) {
      const Bytes values = read_as<Bytes>(symbols + i), tops = group_tops(values);
      write_at(spread_tops + i, tops);
      write_at(spread_ranges + i, group_tops(tops - values));
      write_at(planes + i, transpose_bits((Octets)(tops - values)));
    }
    PerGroup tops{}, ranges{}, widths{};
    for (int group = 0; group < kGroup; ++group) {
      tops[group] = spread_tops[group * kGroup], ranges[group] = spread_ranges[group * kGroup];
    }
    for (int bit = 0; bit < 6; ++bit) widths -= (PerGroup)(ranges >= uint8_t(1 << bit));
    widths = ranges >= 64 ? PerGroup{} + 8 : widths;

    Header header{top_of(tops), 0, widths};
    PerGroup offsets = widths == 8 ? PerGroup{} : header.top - tops;
    header.offset_width = bit_length(top_of(offsets));
    if (header.body_bytes() > kChunk) header.offset_width = 0, header.widths = PerGroup{} + 8, offsets = PerGroup{};
    header.write(headers);
    headers += kHeaderBytes;

    uint8_t* target = body;
    const auto put_planes = [&](TwoOctets group, int width) INLINE_LAMBDA {
      write_at(target, uint64_t(group[0])), write_at(target + width, uint64_t(group[1]));
      target += 2 * width;
    };
    put_planes(transpose_bits((TwoOctets)offsets), header.offset_width);
    for (int group = 0; group < kGroup; ++group) {
      if (__builtin_expect(header.widths[group] == 8, 0)) {  // measured from the chunk's top
        put_planes(transpose_bits((TwoOctets)(header.top - read_as<PerGroup>(symbols + group * kGroup))), 8);
      } else {
        put_planes(read_as<TwoOctets>(planes + group * kGroup), header.widths[group]);
      }
    }
    body = target;
  }
};

}  // namespace
}  // namespace leanadam
