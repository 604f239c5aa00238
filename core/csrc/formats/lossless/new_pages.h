// The module's side of paging: it checks one call's old pages, and hands the new ones to torch through DLPack.
#pragma once

#include <cstdlib>
#include <vector>

#include "../../binding/python.h"
#include "../../run/threads.h"
#include "page.h"

namespace leanadam {

class NewPages {
  // What a capsule holds. It exists before the step, so that nothing is left to fail after it.
  struct Export : DLPackOwner {
    int64_t length;
    std::shared_ptr<void> spares;  // if its bytes lie there
  };

  std::vector<std::vector<Page>> lists;
  std::vector<Page*> pages;
  std::vector<Export*> exports;  // one for each of `pages`
  std::shared_ptr<void> spares;

 public:
  // Takes one moment's list of pages, and returns the job's state for it. Threads share the job out by whole pages.
  Page* add(Job& job, int64_t page_size, PyObject* value, const TensorReader& open) {
    require(page_size > 0 && page_size <= INT32_MAX && page_size % job.block_size == 0 && job.row_gap == 0,
            "the page size", "out of range");
    job.blocks_together = page_size / job.block_size;
    const Owned items(checked(PySequence_List(value)));
    require(PyList_Size(items.get()) == ceil_div(job.size, page_size), "the pages", "wrong number");
    std::vector<Page>& list = lists.emplace_back(PyList_Size(items.get()));
    for (size_t i = 0; i < list.size(); ++i) {
      const Tensor old = open(PyList_GetItem(items.get(), i), "a page");
      require(old.dtype == Dtype::U8, "a page", "wrong dtype");
      list[i] = {std::min<int64_t>(page_size, job.size - i * page_size), (const uint8_t*)old.data, old.size, {}, {}, 0};
      pages.push_back(&list[i]);
    }
    return list.data();
  }

  // Comes before the step, and does all that can fail. Returns a list of capsules for each list that was added.
  Owned reserve(const Kernel& kernel, Threads threads) {
    std::atomic<bool> are_whole = true;
    run_tasks(0, pages.size(), threads, [&](size_t i) {
      if (!kernel.page_is_whole(pages[i]->bytes, pages[i]->length, pages[i]->size)) are_whole = false;
    });
    require(are_whole, "a page", "it is damaged");

    int64_t room = 1;
    for (const Page* page : pages) room += room_for(page->size);
    spares.reset(std::malloc(room), std::free);
    if (!spares) throw std::bad_alloc();
    for (Page* page : pages) page->spare = (uint8_t*)spares.get() + (room -= room_for(page->size));

    exports.reserve(pages.size());
    return list_of(lists.size(),
                   [&](size_t i) { return list_of(lists[i].size(), [&](size_t) { return new_capsule(); }).release(); });
  }

  // Comes after the step, and puts the new pages into the capsules.
  void hand_over() noexcept {
    for (size_t i = 0; i < pages.size(); ++i) {
      exports[i]->tensor.data = pages[i]->new_bytes, exports[i]->length = pages[i]->new_length;
      if (pages[i]->new_bytes == pages[i]->spare) exports[i]->spares = spares;
    }
  }

 private:
  static void release(DLPackOwner* owner) {
    const std::unique_ptr<Export> page(static_cast<Export*>(owner));
    if (!page->spares) std::free(page->tensor.data);
  }

  PyObject* new_capsule() {
    auto page = std::make_unique<Export>();
    page->tensor = {nullptr, kCpu, 0, 1, kUnsigned, 8, 1, &page->length, nullptr, 0};
    page->release = release;
    PyObject* capsule = checked(PyCapsule_New(static_cast<DLPackOwner*>(page.get()), "dltensor", [](PyObject* self) {
      // torch renames the capsules that it adopts.
      if (PyCapsule_IsValid(self, "dltensor")) release((DLPackOwner*)PyCapsule_GetPointer(self, "dltensor"));
    }));
    exports.push_back(page.release());
    return capsule;
  }
};

}  // namespace leanadam
