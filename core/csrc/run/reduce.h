// Shares the sums over gradients' rows and columns out among threads, a band at a time.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "job.h"
#include "threads.h"

namespace leanadam {

// One matrix, and the zeros that its sums go into.
struct Reduction {
  Band whole;
  Dtype dtype;
  float* total;
};

// Bands are added in order, so the number of threads changes no bit.
inline void reduce(const Kernel& kernel, std::span<const Reduction> matrices, Threads threads) {
  constexpr int64_t kBandRows = 256, kMostScratch = 1 << 20;  // floats
  struct Task {
    const Reduction* matrix;
    int64_t row, place;
  };
  std::vector<Task> tasks;
  std::vector<float> scratch;
  int64_t used = 0;

  const auto run = [&] {
    scratch.assign(used, 0);
    run_tasks(0, tasks.size(), threads, [&](size_t index) {
      const auto [matrix, row, place] = tasks[index];
      Band band = matrix->whole;
      band.grad = (const char*)band.grad + row * band.columns * bytes_of(matrix->dtype);
      band.rows = std::min(kBandRows, band.rows - row), band.row_sums += row, band.column_sums = &scratch[place];
      kernel.sum_band[int(matrix->dtype)](band);
    });
    for (const auto& [matrix, row, place] : tasks) {
      for (int64_t i = 0; i < matrix->whole.columns; ++i) matrix->whole.column_sums[i] += scratch[place + i];
    }
    tasks.clear(), used = 0;
  };
  for (const Reduction& matrix : matrices) {
    for (int64_t row = 0; row < matrix.whole.rows; row += kBandRows) {
      tasks.push_back({&matrix, row, used});
      used += matrix.whole.columns;
      if (used >= kMostScratch && int(tasks.size()) >= threads.count) run();
    }
  }
  run();
  for (const Reduction& each : matrices) *each.total = kernel.total_of(each.whole.column_sums, each.whole.columns);
}

}  // namespace leanadam
