// Codes of 4 bits, two to a byte. The compiler vectorises these loops. Bytes are little-endian.
#pragma once

#include "vectors.h"

namespace leanadam {
namespace {

// `codes` has room for an even number.
INLINE void unpack_nibbles(const uint8_t* __restrict packed, int count, uint8_t* __restrict codes) {
  for (int i = 0; i < (count + 1) / 2; ++i) write_at(codes + 2 * i, uint16_t((packed[i] | packed[i] << 4) & 0x0F0F));
}

INLINE void pack_nibbles(const uint8_t* __restrict codes, int count, uint8_t* __restrict packed) {
  for (int i = 0; i < count / 2; ++i) {
    const uint16_t pair = read_as<uint16_t>(codes + 2 * i);
    packed[i] = uint8_t(pair | pair >> 4);
  }
  if (count % 2) packed[count / 2] = codes[count - 1];
}

}  // namespace
}  // namespace leanadam
