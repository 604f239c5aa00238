// What the module and the kernels agree on about pages. Plain data only, as in run/job.h.
#pragma once

#include "../../run/job.h"

namespace leanadam {

constexpr int kChunk = 256, kHeaderBytes = 8;
constexpr int kPageSlack = 64;  // a writer stores whole vectors, and so passes the end of what it means to write

constexpr int64_t header_bytes(int64_t size) { return ceil_div(size, kChunk) * kHeaderBytes; }
constexpr int64_t room_for(int64_t size) { return ceil_div(size, kChunk) * (kHeaderBytes + kChunk) + kPageSlack; }

// A page's length changes, so a step writes a new one. It is known only when the weights have already moved, too late
// to give up for lack of memory. So each page comes with a spare, which is touched only if `malloc` fails.
struct Page {
  int64_t size;  // in elements
  const uint8_t* bytes;
  int64_t length;
  uint8_t* spare;      // of `room_for(size)` bytes
  uint8_t* new_bytes;  // from `malloc`, or else the spare
  int64_t new_length;
};

}  // namespace leanadam
