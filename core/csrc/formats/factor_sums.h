// Sums of squares over the rows and columns of a band. Mirrors formats/factor_sums.py, which gives their order.
#pragma once

#include "../run/strip.h"
#include "outliers.h"

namespace leanadam {
namespace {

constexpr int kPatchRows = 8, kPatchColumns = 256, kPatchVectors = kPatchColumns / kLanes;
constexpr int32_t kGreatestSquare = power_of_two_bits(80);

// Squares and their sums go by their bit patterns.
INLINE Ints add_squares(Ints a, Ints b) { return to_bits(from_bits(a) + from_bits(b)); }

INLINE Ints in_pairs(const Ints (&rows)[kPatchRows]) {
  return add_squares(add_squares(add_squares(rows[0], rows[1]), add_squares(rows[2], rows[3])),
                     add_squares(add_squares(rows[4], rows[5]), add_squares(rows[6], rows[7])));
}

// Adds 256 values up to a vector. `fold_each` can then finish several such vectors at once.
INLINE Ints fold_row(const Ints* values) { return fold_each<kPatchVectors>(values, kPatchVectors, add_squares); }

struct Patch {
  Ints squares[kPatchRows][kPatchVectors], columns[kPatchVectors];

  // Zeros fill what lies past the matrix.
  template <class Type, bool kIsWhole>
  INLINE void read(const Band& band, int64_t row, int64_t column) {
    const auto* first = (const typename Type::Element*)band.grad + row * band.columns + column;
    const int64_t stride = band.columns, height = band.rows - row,
                  width = least<int64_t>(stride - column, kPatchColumns);
    const float gain = band.gain;
    // The next patches' rows are fetched in the order of memory.
    const uintptr_t upcoming = uintptr_t(first) + (kPatchRows * (stride + column) - column) * sizeof *first;
    for_each_vector(Vectors{0, width}, [&](int64_t i, auto lanes) INLINE_LAMBDA {
      for (size_t byte = 0; byte < kPatchRows * kLanes * sizeof *first; byte += 64)
        __builtin_prefetch((const void*)(upcoming + kPatchRows * i * sizeof *first + byte));
      Ints own[kPatchRows];
      UNROLL(8)
      for (int k = 0; k < kPatchRows; ++k) {
        const Floats scaled = kIsWhole || k < height ? Type::read(first + k * stride + i, lanes) * gain : Floats{};
        squares[k][i / kLanes] = own[k] = to_bits(scaled * scaled);
      }
      columns[i / kLanes] = in_pairs(own);
    });
    for (int64_t i = ceil_div(width, kLanes); i < kPatchVectors; ++i) {
      for (auto& own : squares) own[i] = Ints{};
      columns[i] = Ints{};
    }
  }

  // If four columns come near the greatest, each holds a square that is near the greatest, and there is no outlier.
  INLINE bool is_usual() const {
    Ints highest{}, near{};
    for (const Ints column : columns) highest = greatest(highest, column & kMagnitude);
    const int32_t top = greatest_of_each(&highest, 1)[0];
    for (const Ints column : columns) near -= from_bits(column) * (kGreatestLeap / kPatchRows) >= from_bits(top);
    return top <= kGreatestSquare && fold_each(&near, 1, [](Ints a, Ints b) { return a + b; })[0] > kMostOutliers;
  }

  NOINLINE void limit_outliers() {
    for (auto& row : squares) {
      for (Ints& each : row) each = where_positive(from_bits(each), least(each, splat(kGreatestSquare)));
    }
    const auto square = [&](int64_t i) { return read_as<int32_t>((const char*)squares + 4 * i); };
    const int32_t cap = outlier_cap({0, kPatchRows * kPatchColumns}, 0, square);
    for (int i = 0; i < kPatchVectors; ++i) {
      Ints own[kPatchRows];
      for (int k = 0; k < kPatchRows; ++k)
        squares[k][i] = own[k] = squares[k][i] > cap ? to_bits(splat(from_bits(cap) / kGreatestLeap)) : squares[k][i];
      columns[i] = in_pairs(own);
    }
  }

  INLINE void add_rows(float* sums) const {
    Ints folded[kPatchRows];
    for (int k = 0; k < kPatchRows; ++k) folded[k] = fold_row(squares[k]);
    for (int k = 0; k < kPatchRows; k += kLanes)
      store(sums + k, load(sums + k) + from_bits(fold_each(folded + k, kPatchRows - k, add_squares)));
  }
};

template <class Type>
void sum_band(const Band& band) {
  Patch patch;
  for (int64_t row = 0; row < band.rows; row += kPatchRows) {
    float row_sums[kPatchRows + kLanes]{};
    for (int64_t column = 0; column < band.columns; column += kPatchColumns) {
      row + kPatchRows <= band.rows ? patch.read<Type, true>(band, row, column)
                                    : patch.read<Type, false>(band, row, column);
      if (!patch.is_usual()) patch.limit_outliers();
      patch.add_rows(row_sums);
      float* const sums = band.column_sums + column;
      for_each_vector(Vectors{0, least<int64_t>(band.columns - column, kPatchColumns)},
                      [&](int64_t i, auto lanes) INLINE_LAMBDA {
                        store(sums + i, load(sums + i, lanes) + from_bits(patch.columns[i / kLanes]), lanes);
                      });
    }
    std::memcpy(band.row_sums + row, row_sums, least<int64_t>(band.rows - row, kPatchRows) * sizeof(float));
  }
}

float total_of(const float* column_sums, int64_t count) {
  Ints lanes_of_total[kPatchVectors]{};
  for_each_vector(Vectors{0, count}, [&](int64_t i, auto lanes) INLINE_LAMBDA {
    Ints& lane = lanes_of_total[i / kLanes % kPatchVectors];
    lane = add_squares(lane, to_bits(load(column_sums + i, lanes)));
  });
  const Ints folded = fold_row(lanes_of_total);
  return from_bits(fold_each(&folded, 1, add_squares)[0]);
}

}  // namespace
}  // namespace leanadam
