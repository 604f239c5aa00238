// Runs a paged job, and holds its new pages until torch adopts them through DLPack.
#pragma once

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "requests.h"

namespace leanadam {

// One allocation: this description, then the bytes.
struct alignas(16) NewPage {
  DLPackOwner owner;
  int64_t length;
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using NewPages = std::array<std::unique_ptr<NewPage, Free>, 3>;

// A page is missing from the result if memory ran out.
inline NewPages rewrite_pages(Job job) {
  NewPages pages;
  const int moments = 2 + job.amsgrad;
  const int64_t room = ceil_div(job.size, kChunk) * (kHeaderBytes + kChunk) + 8;
  const std::unique_ptr<uint8_t, Free> scratch((uint8_t*)std::malloc(moments * room));
  if (!scratch) return pages;
  for (int i = 0; i < moments; ++i) job.pages[i].rewritten = scratch.get() + i * room;
  job.format->update_strips(job, 0, job.strips_per_row);

  for (int i = 0; i < moments; ++i) {
    const int64_t length = job.pages[i].new_length;
    NewPage* page = (NewPage*)std::malloc(sizeof(NewPage) + length);
    if (!page) break;
    void* bytes = std::memcpy(static_cast<void*>(page + 1), job.pages[i].rewritten, length);
    const DLPackTensor tensor{bytes, kCpu, 0, 1, kUnsigned, 8, 1, &page->length, nullptr, 0};
    *page = {{tensor, nullptr, [](DLPackOwner* owner) { std::free(owner); }}, length};
    pages[i].reset(page);
  }
  return pages;
}

}  // namespace leanadam
