// What the module and the kernels agree on. Plain data only: this header is compiled for every instruction set.
#pragma once

#include <cstdint>

namespace leanadam {

enum class Dtype { F32, BF16, F16, U8, I32, I64, F64, Other };
constexpr int kFloatDtypes = 3;
constexpr int bytes_of(Dtype floats) { return floats == Dtype::F32 ? 4 : 2; }

constexpr int kSmallestBlock = 32, kLargestBlock = 2048;
constexpr int kMostStateTensors = 9, kMostScalars = 16;

constexpr int64_t ceil_div(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

// As TensorSpec in Python.
enum class Per { Element, TwoColumns, Block, Page, Row, Column, Matrix };
struct TensorSpec {
  Dtype dtype;
  Per per;
  int width;  // 0: there is no such tensor
};

struct Job;
struct Noise;
struct Strip;

// A rule with its buffers in one format.
struct Stepper {
  const char* rule;
  int scalar_count, buffer_count, format;
  int strip_size, tensor_count;
  TensorSpec tensors[kMostStateTensors];
  void (*step_blocks)(const Job&, int64_t first, int64_t stop);
};

constexpr bool has_tensor(const Stepper& stepper, Per per) {
  for (int i = 0; i < stepper.tensor_count; ++i) {
    if (stepper.tensors[i].per == per) return true;
  }
  return false;
}

struct WeightMode {
  int id;
  Dtype dtype;
  TensorSpec extra;
  void (*read)(const Job&, const Strip&, float* values);
  void (*move)(const Job&, const Strip&, const float* directions, Noise&);
};

struct Scalars {
  float decay, step_size, moves_weights;
  float of_rule[kMostScalars - 3];
};

// The stack of matrices that factors are for, and where a job starts in it.
struct Window {
  int64_t matrices, height, width, row, column;
};

struct Factors {
  float *rows, *columns, *totals;
};

// The step of one parameter, with every size checked. Each row is cut into blocks.
struct Job {
  const Stepper* stepper;
  const WeightMode* mode;
  void* weights;
  const void* grad;
  Dtype grad_dtype;
  const uint16_t* direction;       // in bf16, if a transform has made one
  void* state[kMostStateTensors];  // each is a tensor's data, or an array of `Page`
  void* extra;
  int64_t size, columns, blocks, blocks_per_row;
  int block_size;
  int blocks_together;  // a thread's share of the blocks starts at a multiple of this
  uint64_t seed, stream, step, first, row_gap;
  Scalars scalars;
  Window window;
  Factors roots;                 // of the new ones, if its state has any
  const float* inverse_columns;  // of the new columns' rough roots
};

// Rows of a gradient, and where the sums of its squares go. Those of the columns are added to.
struct Band {
  const void* grad;
  int64_t rows, columns;
  float gain, *row_sums, *column_sums;
};

struct Sum {
  double squares, count;
};

// All that one instruction set provides.
struct Kernel {
  const Stepper* steppers;
  int stepper_count;
  const WeightMode* modes;
  int mode_count;
  Sum (*sum_squares[kFloatDtypes])(const void* values, int64_t start, int count, bool finite_only);
  void (*sum_band[kFloatDtypes])(const Band&);
  float (*total_of)(const float* column_sums, int64_t count);
  bool (*page_is_whole)(const uint8_t* page, int64_t length, int64_t size);
};

}  // namespace leanadam
