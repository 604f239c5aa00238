// Shares a batch of jobs out among threads.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "../binding/tensors.h"
#include "threads.h"

namespace leanadam {

constexpr int kTaskSize = 1 << 16;

inline bool weights_overlap(std::span<const Job> jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Job& job : jobs) {
    const uintptr_t start = uintptr_t(job.weights);
    if (job.size > 0) spans.emplace_back(start, start + job.size * bytes_of(job.mode->dtype));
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

// If it throws, no job has begun.
inline void run_jobs(std::span<const Job> jobs, Threads threads) {
  // A task is a stretch of one tensor, or several small tensors: each then arrives in cache during the one before.
  struct Stretch {
    const Job* job;
    int64_t first, stop;
  };
  std::vector<Stretch> stretches;
  std::vector<size_t> task_starts, turn_starts{0};
  const bool in_turn = weights_overlap(jobs);  // as in torch, for parameters that share memory
  int64_t room = 0;
  for (const Job& job : jobs) {
    if (job.size == 0) continue;
    if (in_turn) turn_starts.push_back(task_starts.size()), room = 0;
    const int64_t mean_size = job.size / job.blocks;
    const int64_t share = job.blocks / (64 * std::max(threads.count, 1));  // keeps this list small for any tensor
    const int64_t wanted = std::max(ceil_div(kTaskSize, mean_size), share);
    const int64_t stride = ceil_div(wanted, job.blocks_together) * job.blocks_together;
    for (int64_t first = 0; first < job.blocks; first += stride) {
      if (room <= 0) task_starts.push_back(stretches.size()), room = kTaskSize;
      stretches.push_back({&job, first, std::min(first + stride, job.blocks)});
      room -= (stretches.back().stop - first) * mean_size;
    }
  }
  turn_starts.push_back(task_starts.size());
  task_starts.push_back(stretches.size());

  for (size_t turn = 0; turn + 1 < turn_starts.size(); ++turn) {
    run_tasks(turn_starts[turn], turn_starts[turn + 1], threads, [&](size_t task) {
      for (size_t i = task_starts[task]; i < task_starts[task + 1]; ++i) {
        if (i + 1 < task_starts[task + 1]) prefetch_start(*stretches[i + 1].job);
        const auto [job, first, stop] = stretches[i];
        job->stepper->step_blocks(*job, first, stop);
      }
    });
  }
}

// Partial sums are added in a fixed order, so the number of threads changes no bit.
inline std::vector<Sum> sum_squares(const Kernel& kernel, const std::vector<Tensor>& tensors, bool finite_only,
                                    Threads threads) {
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
  run_tasks(0, tasks.size(), threads, [&](size_t index) {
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
