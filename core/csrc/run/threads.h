// Runs numbered tasks on several threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#ifdef _WIN32
// From <windows.h>, whose macros would take many ordinary names.
extern "C" __declspec(dllimport) void* GetModuleHandleA(const char* name);
extern "C" __declspec(dllimport) void* GetProcAddress(void* module, const char* name);
#else
#include <dlfcn.h>
#endif

namespace leanadam {

using Body = void (*)(void* data);

// torch's OpenMP threads spin for a while after each of its operations, and would compete with threads of our own. So
// we borrow them, through the runtime that torch has loaded, and link against none. Returns false if there is none.
inline bool run_on_openmp(Body body, void* data, int threads) {
#ifdef _WIN32  // Intel's runtime, which lacks GCC's entry points here
  static void* const runtime = GetModuleHandleA("libiomp5md.dll");
  if (!runtime) return false;
  static constexpr struct {
    int32_t reserved, flags, reserved_too[2];
    const char* source;
  } kPlace{0, 2, {}, ";leanadam;run_tasks;0;0;;"};
  using Place = const void*;
  using Task = void (*)(int32_t*, int32_t*, Body, void*);
  static const auto own_number = (int32_t (*)(Place))GetProcAddress(runtime, "__kmpc_global_thread_num");
  static const auto set_count = (void (*)(Place, int32_t, int32_t))GetProcAddress(runtime, "__kmpc_push_num_threads");
  static const auto fork = (void (*)(Place, int32_t, Task, ...))GetProcAddress(runtime, "__kmpc_fork_call");
  if (!own_number || !set_count || !fork) return false;
  set_count(&kPlace, own_number(&kPlace), threads);
  fork(&kPlace, 2, [](int32_t*, int32_t*, Body body, void* data) { body(data); }, body, data);
#else
  static const auto parallel = (void (*)(Body, void*, unsigned, unsigned))dlsym(RTLD_DEFAULT, "GOMP_parallel");
  if (!parallel) return false;
  parallel(body, data, threads, 0);
#endif
  return true;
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
  const Body body = [](void* data) { (*static_cast<decltype(work)*>(data))(); };
  if (!threads.in_forked_process && run_on_openmp(body, &work, threads.count)) return;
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
