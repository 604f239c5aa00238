// Runs numbered tasks on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <system_error>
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

// `task(index)` must not throw.
template <class Task>
void run_tasks(size_t count, int threads, const Task& task) {
  std::atomic<size_t> next{0};
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto work = [&] {
    // torch.set_flush_denormal reaches one thread only, and results must not depend on which thread takes a task.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(index);
    std::fesetenv(&own);
  };

  if (threads <= 1 || count <= 1) return work();
  if (const OpenMpParallel parallel = loaded_openmp()) {
    return parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
  }
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (helpers.size() + 1 < std::min<size_t>(threads, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // Fewer threads do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace leanadam
