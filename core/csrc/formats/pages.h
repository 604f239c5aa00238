// The byte codec of the lossless formats, a chunk at a time. Mirrors formats/pages.py.
#pragma once

#include "../job.h"
#include "../lanes.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace leanadam {
namespace {

constexpr int kGroup = 16, kVectorBytes = 4 * kLanes;

typedef uint8_t Group __attribute__((vector_size(kGroup)));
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
  const auto rotated = [&](int bits)
                           INLINE_LAMBDA { return (Bytes)(((Octets)x << bits) | ((Octets)x >> (64 - bits))); };
  x = greatest(x, rotated(8));
  x = greatest(x, rotated(16));
  x = greatest(x, rotated(32));
  Octets other_half{};
  for (int i = 0; i < kLanes / 2; ++i) other_half[i] = ((Octets)x)[i ^ 1];
  return greatest(x, (Bytes)other_half);
}

constexpr uint64_t kEveryByte = 0x0101010101010101u;

INLINE int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// A byte for each group of a chunk, or for each element of a group.
struct Sixteen {
  uint64_t halves[2];

  INLINE int operator[](int index) const { return uint8_t(halves[index / 8] >> index % 8 * 8); }
  INLINE void set(int index, uint64_t value) { halves[index / 8] |= value << index % 8 * 8; }
  INLINE Sixteen transposed() const { return {transpose_bits(halves[0]), transpose_bits(halves[1])}; }
  INLINE int planes_used() const { return (bit_length(halves[0] | halves[1]) + 7) / 8; }

  // Both move eight bytes at a time, and so pass the planes' end.
  static INLINE Sixteen read_planes(const uint8_t*& source, int width) {
    static constexpr uint64_t kMasks[] = {0,           ~0ull >> 56, ~0ull >> 48, ~0ull >> 40, ~0ull >> 32,
                                          ~0ull >> 24, ~0ull >> 16, ~0ull >> 8,  ~0ull};
    const Sixteen planes{read_as<uint64_t>(source) & kMasks[width], read_as<uint64_t>(source + width) & kMasks[width]};
    source += 2 * width;
    return planes;
  }
  INLINE void write_planes(uint8_t*& target, int width) const {
    write_at(target, halves[0]), write_at(target + width, halves[1]);
    target += 2 * width;
  }
};

// No byte of `values` is above `top`, so nothing borrows.
INLINE Sixteen below(uint8_t top, Sixteen values) {
  return {top * kEveryByte - values.halves[0], top * kEveryByte - values.halves[1]};
}

struct Header {
  uint8_t top, offset_width;
  Sixteen widths;

  static INLINE Header read(const uint8_t* p) {
    const uint64_t word = read_as<uint64_t>(p);
    Sixteen widths = Sixteen{word >> 16 & 0xFFFFFF, word >> 40}.transposed();
    for (uint64_t& half : widths.halves) half += (half + kEveryByte) >> 3 & kEveryByte;  // 7 stands for 8
    return {p[0], p[1], widths};
  }
  INLINE void write(uint8_t* p) const {
    Sixteen fields = widths;
    for (uint64_t& half : fields.halves) half -= half >> 3 & kEveryByte;
    const Sixteen planes = fields.transposed();
    write_at(p, uint64_t(top) | uint64_t(offset_width) << 8 | planes.halves[0] << 16 | planes.halves[1] << 40);
  }
  INLINE int body_bytes() const {
    return 2 * (offset_width + int((widths.halves[0] + widths.halves[1]) * kEveryByte >> 56));
  }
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

    const uint8_t* last = source + header.body_bytes() - 2 * header.offset_width;
    const Sixteen offsets = Sixteen::read_planes(last, header.offset_width).transposed();
    alignas(kVectorBytes) uint8_t planes[kChunk], spread_tops[kChunk];
#pragma GCC unroll 16
    for (int group = 0; group < kGroup; ++group) {
      write_at(planes + group * kGroup, Sixteen::read_planes(source, header.widths[group]));
      write_at(spread_tops + group * kGroup, Group{} + uint8_t(header.top - offsets[group]));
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
    alignas(kVectorBytes) uint8_t planes[kChunk], spread_tops[kChunk];
    for (int i = 0; i < kChunk; i += kVectorBytes) {
      const Bytes values = read_as<Bytes>(symbols + i), tops = group_tops(values);
      write_at(spread_tops + i, tops);
      write_at(planes + i, transpose_bits((Octets)(tops - values)));
    }

    Header header{};
    Sixteen tops{};
    uint8_t* target = body;
#pragma GCC unroll 16
    for (int group = 0; group < kGroup; ++group) {
      const Sixteen own = read_as<Sixteen>(planes + group * kGroup);
      const int width = own.planes_used() + (own.planes_used() == 7);
      own.write_planes(target, width);
      header.widths.set(group, width);
      tops.set(group, spread_tops[group * kGroup]);
      header.top = greatest(header.top, spread_tops[group * kGroup]);
    }
    const Sixteen offsets = below(header.top, tops).transposed();
    header.offset_width = offsets.planes_used();

    if (header.body_bytes() <= kChunk) {
      offsets.write_planes(target, header.offset_width);
    } else {
      header = {header.top, 0, {8 * kEveryByte, 8 * kEveryByte}};
      target = body;
      for (int i = 0; i < kChunk; i += kGroup)
        below(header.top, read_as<Sixteen>(symbols + i)).transposed().write_planes(target, 8);
    }
    header.write(headers);
    headers += kHeaderBytes, body = target;
  }
};

}  // namespace
}  // namespace leanadam
