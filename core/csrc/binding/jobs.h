// Turns what Python asks for into checked jobs.
#pragma once

#include <algorithm>
#include <cstring>

#include "../formats/lossless/new_pages.h"
#include "factors.h"
#include "python.h"

namespace leanadam {

// What stays the same about a work from step to step, as native.py packs it.
struct Description {
  int64_t format, buffer_count, mode, block_size, columns, seed, stream, first, row_gap, row, has_direction;
  Window window;
};

template <class Entry, class Matches>
const Entry* find_entry(const Entry* entries, int count, Matches matches, const char* subject) {
  const Entry* entry = std::find_if(entries, entries + count, matches);
  require(entry != entries + count, subject, "not one that it was built with. Reinstall leanadam");
  return entry;
}

// Reads the works of one call. Addresses are read anew at each step, since a tensor's storage can be moved or freed.
struct JobReader {
  const Kernel& kernel;
  const TensorReader& open;
  const char* rule;
  Tensor values, counts;  // as `Scalars` in backends/base.py
  FactorsReader factors;
  NewPages& new_pages;

  // `tensors` is the weights, the gradient, the format's values, the weight mode's and then any direction.
  Job read(const Description& work, PyObject* tensors) const {
    require(PyTuple_Check(tensors) && PyTuple_Size(tensors) >= 2, "a work", "not a tuple of tensors");
    const Tensor weights = open.floats(PyTuple_GetItem(tensors, 0), "a parameter");
    const Tensor grad = open.floats(PyTuple_GetItem(tensors, 1), "a gradient");
    require(grad.size == weights.size, "the gradient", "its size is not the parameter's");

    Job job{};
    const auto is_stepper = [&](const Stepper& each) {
      return each.format == work.format && each.buffer_count == work.buffer_count && !std::strcmp(each.rule, rule);
    };
    const auto is_mode = [&](const WeightMode& each) { return each.id == work.mode && each.dtype == weights.dtype; };
    job.stepper = find_entry(kernel.steppers, kernel.stepper_count, is_stepper, "the rule's format");
    job.mode = find_entry(kernel.modes, kernel.mode_count, is_mode, "the weight mode");
    job.weights = weights.data, job.size = weights.size, job.grad = grad.data, job.grad_dtype = grad.dtype;
    job.seed = work.seed, job.stream = work.stream, job.first = work.first, job.row_gap = work.row_gap;
    cut_into_blocks(job, work);
    read_scalars(job, work.row);
    if (is_factored(job) && job.size > 0) read_factors(job, work);

    const int count = job.stepper->tensor_count;
    const bool has_extra = job.mode->extra.width > 0;
    require(PyTuple_Size(tensors) == 2 + count + has_extra + (work.has_direction != 0), "the state",
            "wrong number of tensors");
    for (int i = 0; i < count; ++i) {
      const TensorSpec& spec = job.stepper->tensors[i];
      PyObject* value = PyTuple_GetItem(tensors, 2 + i);
      job.state[i] =
          spec.per == Per::Page ? new_pages.add(job, work.block_size, value, open) : read_state(job, spec, value);
    }
    if (has_extra) job.extra = read_state(job, job.mode->extra, PyTuple_GetItem(tensors, 2 + count));
    if (work.has_direction) {
      PyObject* direction = PyTuple_GetItem(tensors, 2 + count + has_extra);
      job.direction = (const uint16_t*)read_state(job, {Dtype::BF16, Per::Element, 1}, direction);
    }
    return job;
  }

 private:
  static bool is_factored(const Job& job) { return has_tensor(*job.stepper, Per::Row); }

  static void cut_into_blocks(Job& job, const Description& work) {
    // A format without blocks takes a strip at a time.
    const bool has_blocks = has_tensor(*job.stepper, Per::Block);
    const int64_t block_size = has_blocks ? work.block_size : job.stepper->strip_size;
    require(block_size > 0 && block_size <= kLargestBlock && block_size % kSmallestBlock == 0, "the block size",
            "out of range");
    job.block_size = block_size, job.blocks_together = 1;
    if (job.size == 0) return;
    require(work.columns > 0 && job.size % work.columns == 0, "the row length", "it does not divide the size");
    // With no short blocks and no gaps, rows matter only to factors.
    const bool has_rows = (has_blocks && work.columns % block_size) || work.row_gap || is_factored(job);
    job.columns = has_rows ? work.columns : job.size;
    job.blocks_per_row = ceil_div(job.columns, block_size);
    job.blocks = job.size / job.columns * job.blocks_per_row;
  }

  void read_scalars(Job& job, int64_t row) const {
    const int count = job.stepper->scalar_count;
    require(values.dtype == Dtype::F64 && counts.dtype == Dtype::I64, "the scalars", "wrong dtype");
    require(values.size == counts.size * count && 0 <= row && row < counts.size, "the scalars", "wrong size");
    float narrow[kMostScalars]{};
    std::copy_n((const double*)values.data + row * count, count, narrow);
    std::memcpy(&job.scalars, narrow, sizeof job.scalars);
    job.step = ((const int64_t*)counts.data)[row];
  }

  void read_factors(Job& job, const Description& work) const {
    const Window& window = job.window = work.window;
    job.roots = factors.read(work.row, window), job.inverse_columns = job.roots.columns + factors.values.size;
    const bool fits = window.row >= 0 && job.size / job.columns <= window.matrices * window.height - window.row &&
                      window.column >= 0 && job.columns <= window.width - window.column;
    require(fits, "a tile", "it lies outside its factors");
  }

  static int64_t count_of(const Job& job, Per per) {
    switch (per) {
      case Per::TwoColumns:
        return job.size / job.columns * ceil_div(job.columns, 2);
      case Per::Block:
        return job.blocks;
      case Per::Row:
        return job.window.matrices * job.window.height;
      case Per::Column:
        return job.window.matrices * job.window.width;
      case Per::Matrix:
        return job.window.matrices;
      default:
        return job.size;
    }
  }

  void* read_state(const Job& job, const TensorSpec& spec, PyObject* value) const {
    const Tensor tensor = open(value, "a state tensor");
    require(tensor.dtype == spec.dtype, "a state tensor", "wrong dtype");
    require(job.size == 0 || tensor.size == count_of(job, spec.per) * spec.width, "a state tensor", "wrong size");
    return tensor.data;
  }
};

}  // namespace leanadam
