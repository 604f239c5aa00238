// Shares a batch of jobs out among threads.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "new_pages.h"
#include "requests.h"
#include "threads.h"

namespace leanadam {

constexpr int kTaskSize = 1 << 16;

inline bool weights_overlap(std::span<const Job> jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Job& job : jobs) {
    const uintptr_t start = uintptr_t(job.weights);
    spans.emplace_back(start, start + job.size * bytes_of(job.mode->dtype));
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.second > b.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

inline void prefetch_start(const Job& job) {
  for (const void* tensor :
       {job.grad, (const void*)job.weights, (const void*)job.state[0], (const void*)job.state[1]}) {
    for (int byte = 0; byte < 1024; byte += 64) __builtin_prefetch((const void*)(uintptr_t(tensor) + byte), 0, 2);
  }
}

// `pages` has an item for each job.
inline void run_jobs(std::span<const Job> jobs, std::span<NewPages> pages, int threads) {
  if (weights_overlap(jobs)) {  // parameters that share memory take their steps in turn, as in torch
    for (size_t i = 0; i < jobs.size(); ++i) run_jobs(jobs.subspan(i, 1), pages.subspan(i, 1), threads);
    return;
  }
  // A task is a stretch of one tensor, or several small tensors: each then arrives in cache during the one before.
  struct Stretch {
    const Job* job;
    int64_t first, stop;
  };
  std::vector<Stretch> stretches;
  std::vector<size_t> task_starts;
  int64_t room = 0;
  for (const Job& job : jobs) {
    const int64_t strips = job.size / job.columns * job.strips_per_row, strip_size = job.size / strips;
    // A page can only be read in order. Otherwise, the cap on stretches keeps this list small for any tensor.
    const int64_t share = job.format->page_is_whole ? strips : strips / (16 * std::max(threads, 1));
    const int64_t stride = std::max(ceil_div(kTaskSize, strip_size), share);
    for (int64_t first = 0; first < strips; first += stride) {
      if (room <= 0) task_starts.push_back(stretches.size()), room = kTaskSize;
      stretches.push_back({&job, first, std::min(first + stride, strips)});
      room -= (stretches.back().stop - first) * strip_size;
    }
  }
  task_starts.push_back(stretches.size());
  run_tasks(task_starts.size() - 1, threads, [&](size_t task) {
    for (size_t i = task_starts[task]; i < task_starts[task + 1]; ++i) {
      if (i + 1 < task_starts[task + 1]) prefetch_start(*stretches[i + 1].job);
      const auto [job, first, stop] = stretches[i];
      if (job->format->page_is_whole) {
        pages[job - jobs.data()] = rewrite_pages(*job);
      } else {
        job->format->update_strips(*job, first, stop);
      }
    }
  });
}

// Partial sums are added in a fixed order, so the number of threads changes no bit.
inline std::vector<Sum> sum_squares(const Kernel& kernel, const std::vector<Tensor>& tensors, bool finite_only,
                                    int threads) {
  struct Task {
    size_t tensor;
    int64_t start;
    Sum sum;
  };
  constexpr int64_t kSize = 4 * kTaskSize;
  std::vector<Task> tasks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (int64_t start = 0; start < tensors[i].size; start += kSize) tasks.push_back({i, start, {}});
  }
  run_tasks(tasks.size(), threads, [&](size_t index) {
    Task& task = tasks[index];
    const Tensor& tensor = tensors[task.tensor];
    const int count = int(std::min(kSize, tensor.size - task.start));
    task.sum = kernel.sum_squares[int(tensor.dtype)](tensor.data, task.start, count, finite_only);
  });
  std::vector<Sum> sums(tensors.size());
  for (const Task& task : tasks)
    sums[task.tensor].squares += task.sum.squares, sums[task.tensor].count += task.sum.count;
  return sums;
}

}  // namespace leanadam
