// Turns what Python asks for into checked jobs.
#pragma once

#include <algorithm>
#include <vector>

#include "tensors.h"

namespace leanadam {

struct Request {
  Tensor weights, grad;
  Tensor state[kMostStateTensors + 1];               // the format's tensors, then the weight mode's
  std::vector<Tensor> pages[kMostStateTensors + 1];  // in place of those that are lists
  int state_count, format, mode, amsgrad, block_size, moves_weights;
  long long columns, seed, stream, step, first, row_gap;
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
  if (spec.per == Per::Page) return nullptr;
  require(tensor.dtype == spec.dtype, "a state tensor", "wrong dtype");
  require(tensor.size == (spec.per == Per::Element ? elements : blocks) * spec.width, "a state tensor", "wrong size");
  return tensor.data;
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
  // With no short blocks and no gaps, rows don't matter.
  job.columns = request.columns % job.block_size || request.row_gap ? request.columns : job.size;
  job.blocks_per_row = ceil_div(job.columns, job.block_size);
  // 16-bit weights leave the memory time to spare, so a longer strip can share out the work on its blocks' scales.
  const int strip_size = job.format->strip_size * (job.format->has_blocks && job.mode->dtype != Dtype::F32 ? 2 : 1);
  job.strip_size = std::max(strip_size / job.block_size, 1) * job.block_size;
  job.strips_per_row = ceil_div(job.columns, job.strip_size);

  const int64_t blocks = job.size / job.columns * job.blocks_per_row;
  const int count = request.amsgrad ? job.format->count_with_amsgrad : job.format->count;
  const bool has_extra = job.mode->extra.width > 0;
  require(request.state_count == count + has_extra, "the state", "wrong number of tensors");
  for (int i = 0; i < count; ++i)
    job.state[i] = checked_state(request.state[i], job.format->tensors[i], job.size, blocks);
  if (has_extra) job.extra = checked_state(request.state[count], job.mode->extra, job.size, blocks);

  job.weights = request.weights.data;
  job.grad = request.grad.data;
  job.grad_dtype = request.grad.dtype;
  job.amsgrad = request.amsgrad;
  job.moves_weights = request.moves_weights;
  job.seed = request.seed, job.stream = request.stream, job.step = request.step, job.first = request.first;
  job.row_gap = request.row_gap;
  job.coefficients = request.coefficients;
  return job;
}

inline void* advanced(const void* data, int64_t bytes) { return data ? (char*)data + bytes : nullptr; }

// A paged tensor becomes a job for each page.
inline void add_jobs(std::vector<Job>& jobs, const Kernel& kernel, const Request& request) {
  if (request.weights.size == 0) return;
  const Job whole = make_job(kernel, request);
  if (!whole.format->page_is_whole) return jobs.push_back(whole);

  require(request.block_size > 0, "the page size", "out of range");
  const int count = whole.amsgrad ? whole.format->count_with_amsgrad : whole.format->count;
  for (int64_t index = 0, start = 0; start < whole.size; ++index, start += request.block_size) {
    Job job = whole;
    job.size = job.columns = std::min<int64_t>(request.block_size, whole.size - start);
    job.strips_per_row = ceil_div(job.size, job.strip_size);
    job.first += start;
    job.weights = advanced(job.weights, start * bytes_of(job.mode->dtype));
    job.grad = advanced(job.grad, start * bytes_of(job.grad_dtype));
    job.extra = advanced(job.extra, start * job.mode->extra.width * bytes_of(job.mode->extra.dtype));
    for (int i = 0, moment = 0; i < count; ++i) {
      const TensorSpec& spec = job.format->tensors[i];
      job.state[i] = advanced(job.state[i], start * spec.width * bytes_of(spec.dtype));
      if (spec.per != Per::Page) continue;
      require(int64_t(request.pages[i].size()) == ceil_div(whole.size, request.block_size), "the pages",
              "wrong number");
      const Tensor& page = request.pages[i][index];
      require(page.dtype == Dtype::U8 && job.format->page_is_whole((const uint8_t*)page.data, page.size, job.size),
              "a page", "it is damaged");
      job.state[i] = page.data;
      job.pages[moment++].length = page.size;
    }
    jobs.push_back(job);
  }
}

}  // namespace leanadam
