// Turns requests into checked jobs, and shares a batch of them out among threads.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "tensors.h"
#include "threads.h"

namespace leanadam {

constexpr int kTaskSize = 1 << 16;

struct Request {
  Tensor weights, grad;
  Tensor state[kMostStateTensors + 2];  // the format's tensors, the weight mode's, and spare room for pages
  int state_count, format, mode, amsgrad, block_size, moves_weights;
  long long columns, seed, stream, step, first;
  Coefficients coefficients;
};

inline int64_t ceil_div(int64_t numerator, int64_t denominator) { return (numerator + denominator - 1) / denominator; }

template <class Entry, class Matches>
const Entry* find_entry(const Entry* entries, int count, Matches matches, const char* subject) {
  const Entry* entry = std::find_if(entries, entries + count, matches);
  require(entry != entries + count, subject, "not one that it was built with. Reinstall leanadam");
  return entry;
}

inline void* checked_state(const Tensor& tensor, const TensorSpec& spec, int64_t elements, int64_t blocks) {
  require(tensor.dtype == spec.dtype, "a state tensor", "wrong dtype");
  require(spec.per == Per::Page || tensor.size == (spec.per == Per::Element ? elements : blocks) * spec.width, "a state tensor", "wrong size");
  return tensor.data;
}

inline void take_pages(Job& job, const Request& request, int count) {
  const Tensor& spare = request.state[request.state_count - 1];
  const int64_t room = spare.size / 3;
  require(spare.dtype == Dtype::U8 && room >= ceil_div(job.size, kChunk) * (kHeaderBytes + kChunk) + 8, "the spare room",
          "too small");
  for (int i = 0, moment = 0; i < count; ++i) {
    if (job.format->tensors[i].per != Per::Page) continue;
    const Tensor& page = request.state[i];
    require(job.format->page_is_whole((const uint8_t*)page.data, page.size, job.size), "a page", "it is damaged");
    job.pages[moment] = {page.size, (uint8_t*)spare.data + moment * room, 0};
    ++moment;
  }
}

// `request` is not empty.
inline Job make_job(const Kernel& kernel, const Request& request) {
  Job job{};
  job.format = find_entry(
      kernel.formats, kernel.format_count, [&](const Format& each) { return each.id == request.format; }, "the format");
  job.mode = find_entry(
      kernel.modes, kernel.mode_count,
      [&](const WeightMode& each) { return each.id == request.mode && each.dtype == request.weights.dtype; },
      "the weight mode");
  job.size = request.weights.size;
  require(request.grad.size == job.size, "the gradient", "its size is not the parameter's");
  require(request.columns > 0 && job.size % request.columns == 0, "the row length", "it does not divide the size");

  job.block_size = job.format->has_blocks ? request.block_size : 1;
  require(!job.format->has_blocks ||
              (job.block_size > 0 && job.block_size <= kLargestBlock && job.block_size % kSmallestBlock == 0),
          "the block size", "out of range");
  job.columns = request.columns % job.block_size ? request.columns : job.size;  // with no short blocks, rows don't matter
  job.blocks_per_row = ceil_div(job.columns, job.block_size);
  job.strip_size = std::max(job.format->strip_size / job.block_size, 1) * job.block_size;
  job.strips_per_row = ceil_div(job.columns, job.strip_size);

  const int64_t blocks = job.size / job.columns * job.blocks_per_row;
  const int count = request.amsgrad ? job.format->count_with_amsgrad : job.format->count;
  const bool has_extra = job.mode->extra.width > 0;
  const bool has_pages = job.format->page_is_whole;
  require(request.state_count == count + has_extra + has_pages, "the state", "wrong number of tensors");
  for (int i = 0; i < count; ++i) job.state[i] = checked_state(request.state[i], job.format->tensors[i], job.size, blocks);
  if (has_extra) job.extra = checked_state(request.state[count], job.mode->extra, job.size, blocks);
  if (has_pages) take_pages(job, request, count);

  job.weights = request.weights.data;
  job.grad = request.grad.data;
  job.grad_dtype = request.grad.dtype;
  job.amsgrad = request.amsgrad;
  job.moves_weights = request.moves_weights;
  job.seed = request.seed, job.stream = request.stream, job.step = request.step, job.first = request.first;
  job.coefficients = request.coefficients;
  return job;
}

inline bool weights_overlap(std::span<const Job> jobs) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Job& job : jobs) {
    const uintptr_t start = uintptr_t(job.weights);
    spans.emplace_back(start, start + job.size * (job.mode->dtype == Dtype::F32 ? 4 : 2));
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](const auto& a, const auto& b) { return a.second > b.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

inline void prefetch_start(const Job& job) {
  for (const void* tensor : {job.grad, (const void*)job.weights, (const void*)job.state[0], (const void*)job.state[1]}) {
    for (int byte = 0; byte < 1024; byte += 64) __builtin_prefetch((const void*)(uintptr_t(tensor) + byte), 0, 2);
  }
}

inline void run_jobs(std::span<const Job> jobs, int threads) {
  if (weights_overlap(jobs)) {  // parameters that share memory take their steps in turn, as in torch
    for (const Job& job : jobs) run_jobs({&job, 1}, threads);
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
      stretches[i].job->format->update_strips(*stretches[i].job, stretches[i].first, stretches[i].stop);
    }
  });
}

// Partial sums are added in a fixed order, so the number of threads changes no bit.
inline std::vector<Sum> sum_squares(const Kernel& kernel, const std::vector<Tensor>& tensors, bool finite_only, int threads) {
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
  for (const Task& task : tasks) sums[task.tensor].squares += task.sum.squares, sums[task.tensor].count += task.sum.count;
  return sums;
}

}  // namespace leanadam
