// Reads a tensor's description from DLPack, and refuses whatever a kernel could not safely walk.
#pragma once

#include <stdexcept>
#include <string>

#include "../run/job.h"

namespace leanadam {

enum DLPackDevice { kCpu = 1, kPinnedCuda = 3, kPinnedRocm = 11 };
enum DLPackType { kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4 };

// The layout of DLPack's DLTensor, with which a "dltensor" capsule starts.
struct DLPackTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// DLManagedTensor, which is what such a capsule holds.
struct DLPackOwner {
  DLPackTensor tensor;
  void* context;
  void (*release)(DLPackOwner*);
};

// The start of DLPackExchangeAPI, in major version 1.
struct DLPackApi {
  uint32_t major_version, minor_version;
  void *earlier_api, *allocate, *export_managed, *import_managed;
  int (*describe)(void* object, DLPackTensor* out);
};

struct Tensor {
  void* data;
  int64_t size;
  Dtype dtype;
};

inline void require(bool holds, const char* subject, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("leanadam's kernel refuses ") + subject + ": " + fault);
}

inline Dtype dtype_of(const DLPackTensor& tensor) {
  const auto is = [&](DLPackType code, int bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(kFloat, 32)) return Dtype::F32;
  if (is(kBrainFloat, 16)) return Dtype::BF16;
  if (is(kFloat, 16)) return Dtype::F16;
  if (is(kUnsigned, 8)) return Dtype::U8;
  if (is(kInt, 32)) return Dtype::I32;
  if (is(kInt, 64)) return Dtype::I64;
  return is(kFloat, 64) ? Dtype::F64 : Dtype::Other;
}

inline Tensor read_tensor(const DLPackTensor& tensor, const char* subject) {
  const int device = tensor.device_type;
  require(device == kCpu || device == kPinnedCuda || device == kPinnedRocm, subject, "not in host memory");
  int64_t size = 1;
  bool contiguous = true;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    contiguous &= !tensor.strides || tensor.shape[dim] == 1 || tensor.strides[dim] == size;
    require(tensor.shape[dim] >= 0 && !__builtin_mul_overflow(size, tensor.shape[dim], &size), subject, "bad shape");
  }
  if (size == 0) return {nullptr, 0, dtype_of(tensor)};
  require(contiguous, subject, "not contiguous");
  require(tensor.data, subject, "its storage has been freed");
  // It may be at any address: weights that are mapped from a safetensors file often are.
  return {static_cast<char*>(tensor.data) + tensor.byte_offset, size, dtype_of(tensor)};
}

}  // namespace leanadam
