// What the module and the kernels agree on. Plain data only: this header is compiled for every instruction set.
#pragma once

#include <cstdint>

namespace leanadam {

enum class Dtype { F32, BF16, F16, U8, I32, Other };
constexpr int kFloatDtypes = 3;

constexpr int kSmallestBlock = 32, kLargestBlock = 2048;
constexpr int kMostStateTensors = 9;
constexpr int kChunk = 256, kHeaderBytes = 8;  // of a page

// As in rules.py.
struct Coefficients {
  float grad_scale, l2, beta1, first_gain, beta2, second_gain, eps, decay, step_size;
};

// As TensorSpec in layout.py.
enum class Per { Element, Block, Page };
struct TensorSpec {
  Dtype dtype;
  Per per;
  int width;  // 0: there is no such tensor
};

struct Job;
struct Strip;

struct Format {
  int id;
  bool has_blocks;
  int strip_size;
  int count, count_with_amsgrad;
  TensorSpec tensors[kMostStateTensors];
  void (*update_strips)(const Job&, int64_t first, int64_t stop);
  bool (*page_is_whole)(const uint8_t* page, int64_t length, int64_t size) = nullptr;  // if it has pages
};

struct WeightMode {
  int id;
  Dtype dtype;
  TensorSpec extra;
  void (*read)(const Job&, const Strip&, float* values);
  void (*move)(const Job&, const Strip&);
};

// A page's length changes, so a step writes a new one.
struct Page {
  int64_t length;
  uint8_t* rewritten;  // room for the longest page, and eight bytes more
  mutable int64_t new_length;
};

// One parameter's step, with every size checked. It is cut into strips: whole blocks of one row, that fit in L1.
struct Job {
  const Format* format;
  const WeightMode* mode;
  void* weights;
  const void* grad;
  Dtype grad_dtype;
  void* state[kMostStateTensors];
  void* extra;
  Page pages[3];
  bool amsgrad, moves_weights;
  int64_t size, columns, blocks_per_row, strips_per_row;
  int block_size, strip_size;
  uint64_t seed, stream, step, first, row_gap;
  Coefficients coefficients;
};

struct Sum {
  double squares, count;
};

// All that one instruction set provides.
struct Kernel {
  const Format* formats;
  int format_count;
  const WeightMode* modes;
  int mode_count;
  Sum (*sum_squares[kFloatDtypes])(const void* values, int64_t start, int count, bool finite_only);
};

}  // namespace leanadam
