// Checks what Python says of factors: where a matrix's are in one vector of all, and where a tile lies in its matrix.
#pragma once

#include <cstring>
#include <vector>

#include "../run/reduce.h"
#include "python.h"

namespace leanadam {

// As `Factors` in backends/base.py. The values are the first of `planes` vectors of one length.
struct FactorsReader {
  Tensor values{}, places{};

  FactorsReader(const TensorReader& open, PyObject* factors, int planes) {
    if (factors == Py_None) return;
    require(PyTuple_Check(factors) && PyTuple_Size(factors) == 2, "the factors", "not a pair of tensors");
    values = open(PyTuple_GetItem(factors, 0), "the factors"),
    places = open(PyTuple_GetItem(factors, 1), "the factors");
    require(values.dtype == Dtype::F32 && places.dtype == Dtype::I64, "the factors", "wrong dtype");
    values.size /= planes;
  }

  Factors read(int64_t row, const Window& window) const {
    require(0 <= row && row < places.size / 3, "the factors", "a parameter has none");
    const int64_t* own = (const int64_t*)places.data + 3 * row;
    return {part(own[0], window.matrices, window.height), part(own[1], window.matrices, window.width),
            part(own[2], window.matrices, 1)};
  }

 private:
  float* part(int64_t start, int64_t matrices, int64_t in_each) const {
    const bool fits = 0 <= start && start <= values.size && matrices > 0 && in_each > 0 &&
                      in_each <= (values.size - start) / matrices;
    require(fits, "the factors", "wrong size");
    return (float*)values.data + start;
  }
};

// What stays the same about a gradient that is to be summed, as native.py packs it.
struct SumsDescription {
  int64_t row, height, width;
};

inline void add_reductions(std::vector<Reduction>& all, const SumsDescription& described, const Tensor& grad,
                           const Tensor& gains, const FactorsReader& sums) {
  const auto [row, height, width] = described;
  require(height > 0 && width > 0 && grad.size % width == 0 && grad.size / width % height == 0, "a gradient",
          "it is not made of such matrices");
  require(gains.dtype == Dtype::F32 && 0 <= row && row < gains.size, "the gains", "wrong dtype or size");
  const int64_t matrices = grad.size / width / height;
  const Factors own = sums.read(row, {matrices, height, width, 0, 0});
  for (int64_t i = 0; i < matrices; ++i) {
    const void* first = (const char*)grad.data + i * height * width * bytes_of(grad.dtype);
    const Band whole{
        first, height, width, ((const float*)gains.data)[row], own.rows + i * height, own.columns + i * width};
    all.push_back({whole, grad.dtype, own.totals + i});
  }
}

}  // namespace leanadam
