// Runs numbered tasks on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>
#include <thread>
#include <vector>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

namespace leanadam {

using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// torch's OpenMP threads spin for a while after each of its operations, and would compete with threads of our own. So
// we borrow them, through the runtime that torch has loaded, and link against none.
inline OpenMpParallel loaded_openmp() {
#ifdef RTLD_DEFAULT
  static const auto parallel = reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return parallel;
#else
  return nullptr;
#endif
}

struct Threads {
  int count;
  int in_forked_process;  // where OpenMP would wait for ever on threads that only the parent has
};

// Runs `task(index)` for each index from `first` up to `stop`. Neither it nor this function throws.
template <class Task>
void run_tasks(size_t first, size_t stop, Threads threads, const Task& task) {
  std::atomic<size_t> next{first};
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto work = [&] {
    // torch.set_flush_denormal reaches one thread only, and results must not depend on which thread takes a task.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < stop;) task(index);
    std::fesetenv(&own);
  };

  if (threads.count <= 1 || stop - first <= 1) return work();
  if (const OpenMpParallel parallel = loaded_openmp(); parallel && !threads.in_forked_process) {
    return parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads.count, 0);
  }
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < std::min<size_t>(threads.count, stop - first)) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Out of threads or of memory. Fewer threads do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace leanadam
